"""Measuring each block while the leanest plan runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from .._mindspore.scopes import RECOMPUTE
from .policy import BlockProfile

_VIEWS = ("Reshape", "Depend", "MakeTuple", "Load")
# On CPU, each of these keeps two int64 indices per element if it broadcasts. Transpose keeps one.
_BROADCASTING = ("Add", "Sub", "Mul", "RealDiv", "Div", "Maximum", "Minimum", "Pow")
_INDEX_BYTES = 8


def profile(count: int, slots: np.ndarray, inner: Sequence[float]) -> list[BlockProfile]:
    """From one micro-batch's `Library.take_slots`, and each of those calls' inner bytes."""
    blocks, sizes, arrived, resumed, moving = slots.T
    if len(inner) != len(slots):
        inner = [math.inf] * len(slots)
    # A block computes until the next one's input arrives. Nothing marks the last one's end.
    seconds = np.maximum(arrived[1:] - resumed[:-1], 0)
    seconds = np.append(seconds, seconds[-1] if len(seconds) else 1e-3)
    rows = np.column_stack([sizes, inner, seconds, moving])
    totals = [rows[blocks == block].sum(0) for block in range(count)]
    # Blocks of the same sizes share their median times, so that noise does not choose among them.
    alike = defaultdict(list)
    for total in totals:
        alike[total[0], total[1]].append(total[2:])
    times = {key: [median(column) for column in zip(*rows)] for key, rows in alike.items()}
    return [BlockProfile(*map(float, (*total[:2], *times[total[0], total[1]]))) for total in totals]


def inner_bytes(graph: Any, halves: tuple[int, ...]) -> list[float]:
    """For each swapped call in a step's graph, what its gradients read of its recomputation.

    In the graph's order, a call's recomputation follows the second read of its token. The indices
    that its operators keep are taken off, since a block that is kept has no such operators.
    """
    nodes = {node.name: node for node in graph.node}
    calls: dict[str, set[str]] = {}  # by token: the recomputed tensors that gradients read
    recomputed: dict[str, str] = {}  # the token that each recomputed tensor belongs to
    sizes = {node.name: _size(node.output_type) for node in graph.node}
    sizes |= {param.name: _size(param.type) for param in graph.parameters}
    sizes |= {const.key: math.prod(const.value.tensor_val.dims) for const in graph.const_vals}
    indices: Counter[str] = Counter()
    token = None
    for node in graph.node:
        if node.op_type == "Custom" and node.scope.startswith(RECOMPUTE):
            read = _origins(nodes, node.input[-1].name)[0]
            token = read if read in calls else None
            calls.setdefault(read, set())
        elif token and node.scope.startswith(RECOMPUTE):
            recomputed[node.name] = token
            operands = (sizes.get(edge.name, 1) for edge in node.input)
            if node.op_type in _BROADCASTING and any(1 < n < sizes[node.name] for n in operands):
                indices[token] += 2 * _INDEX_BYTES * sizes[node.name]
            elif node.op_type == "Transpose":
                indices[token] += _INDEX_BYTES * sizes[node.name]
        elif node.scope.startswith("Gradients"):
            for name in (n for edge in node.input for n in _origins(nodes, edge.name)):
                if name in recomputed:
                    calls[recomputed[name]].add(name)
    return [
        float(sum(_bytes(nodes[name], halves) for name in names) - indices[call])
        for call, names in calls.items()
    ]


def _origins(nodes: dict[str, Any], name: str) -> list[str]:
    """The tensors whose memory `name` is a view or a tuple of."""
    node = nodes.get(name)
    if node is None or node.op_type not in _VIEWS:
        return [name]
    edges = node.input if node.op_type == "MakeTuple" else node.input[:1]
    return [origin for edge in edges for origin in _origins(nodes, edge.name)]


def _size(kind: Any) -> int:
    return int(math.prod(dim.size for dim in kind.tensor_type.shape.dim))


def _bytes(node: Any, halves: tuple[int, ...]) -> int:
    halved = node.output_type.tensor_type.elem_type in halves
    return _size(node.output_type) * (2 if halved else 4)
