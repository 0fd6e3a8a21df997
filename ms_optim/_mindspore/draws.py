"""Keeping random operators out of recomputation, where they would draw other numbers.

`Primitive.recompute(False)` does that, but functions such as `ops.rand` make their operators only
while a graph compiles: some through `Primitive.__init__`, and some in C++, from a table of labels.
"""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore.ops import Primitive

from . import lookup
from .cell_code import reads
from .scopes import RECOMPUTE

_KEPT = "recompute"  # the attribute, which is then False
_RANDOM = re.compile(
    r"(?!.*Grad)(Gamma$|Fractional(Max|Avg)Pool$|NonDeterministic|SampleDistorted"
    r"|.*(Dropout(?!DoMask)|Rand|Uniform|Normal(?!iz)|Bernoulli|Multinomial|Poisson$|Laplace))"
)
_RANDOM_FUNCTION = re.compile(
    r"dropout(\dd)?|rand(n|int)?(_like)?|randperm|bernoulli|uniform|(standard_)?normal"
    r"|multinomial|gumbel_softmax|shuffle"
)


def warn_of_eager_draws(network: nn.Cell) -> None:
    """PyNative runs a block under `Cell.recompute()` twice, whatever its operators' marks."""
    if ms.get_context("mode") == ms.GRAPH_MODE:
        return
    for name, cell in network.cells_and_names():
        if not (cell.get_scope() or "").startswith(RECOMPUTE):
            continue
        held = any(getattr(operator, "keep_prob", 0) != 1 for operator in _held_draws(cell))
        if held or (called := _called_draws(cell)):
            unless = "" if held else f", unless its ops.{called[0]} has no effect"
            warnings.warn(
                f"{name or 'the network'} draws other numbers when PyNative recomputes it, so the "
                f"gradients are wrong{unless}; use GRAPH_MODE, or do not recompute it",
                stacklevel=3,
            )
            return


@contextmanager
def keeping_draws(network: nn.Cell) -> Iterator[None]:
    """Mark the random operators that a network holds, and those that this thread now makes."""
    for _, cell in network.cells_and_names():
        for operator in _held_draws(cell):
            if _KEPT not in operator.attrs and not _is_seeded(operator):
                operator.add_prim_attr(_KEPT, False)
    thread, initialize = threading.get_ident(), Primitive.__init__

    def marking(self: Primitive, *args: Any, **named: Any) -> None:
        initialize(self, *args, **named)
        if threading.get_ident() == thread and _RANDOM.match(self.name):
            self.add_prim_attr(_KEPT, False)

    labels = _labels()
    try:
        Primitive.__init__ = marking
        for label in labels:
            label[_KEPT] = False
        yield
    finally:
        Primitive.__init__ = initialize
        for label in labels:
            label.pop(_KEPT, None)


def repeated_draws(graph: Any) -> list[str]:
    """The operators of a `compiled_graph` that escaped the marks, and may draw twice."""
    constants = {constant.key: constant.value for constant in graph.const_vals}
    found = set()
    for node in graph.node:
        attributes = {attribute.name: attribute.value for attribute in node.attribute}
        is_random = "side_effect_hidden" in attributes or _RANDOM.match(node.op_type)
        is_kept = _KEPT in attributes and not attributes[_KEPT].bool_val
        seeds = (constants[edge.name].int_val for edge in node.input if edge.name in constants)
        is_seeded = node.op_type == "Dropout" and any(seeds)
        if is_random and node.scope.startswith(RECOMPUTE) and not (is_kept or is_seeded):
            found.add(node.op_type)
    return sorted(found)


def _held_draws(cell: nn.Cell) -> list[Primitive]:
    held = vars(cell).get("_primitives", {}).values()
    return [operator for operator in held if operator and _RANDOM.match(operator.name)]


def _called_draws(cell: nn.Cell) -> list[str]:
    named = ((name.lstrip("."), value) for name, value in reads(cell) if value is not None)
    return sorted(
        n for n, value in named if _RANDOM_FUNCTION.fullmatch(n) and value is vars(ops).get(n)
    )


def _is_seeded(operator: Primitive) -> bool:
    """Both copies of a seeded Dropout draw one sequence, so its mask need not be kept."""
    return operator.name == "Dropout" and bool(operator.Seed0 or operator.Seed1)


@cache
def _labels() -> list[dict[str, Any]]:
    table = lookup(
        "mindspore.ops.auto_generate.cpp_create_prim_instance_helper:op_labels",
        without="ops.dropout draws another mask when it is recomputed",
    )
    return [label for name, label in (table or {}).items() if _RANDOM.match(name)]
