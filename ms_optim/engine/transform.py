"""What an owner does with whole matrices: split → transform → scale → merge."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from ..tensors import parts_of, widen
from ..tuples import each, item, pick
from .plan import Entry
from .rule import Tensors
from .subset import check_shapes, shape_of


def outer_scale(entry: Entry) -> float:
    """The part of the pieces' scales that is left to the last stage, where it costs nothing."""
    return 1.0 if entry.row_slot else entry.pieces[-1].scale


@ms.jit_class
class Transform:
    """`transform(wholes, rows)` gives the entries' updates, and their new row state.

    Matrices of one shape and rule go through `rule.transform` as one batch.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.splits, self.merges, self.keys = zip(*(entry.splitter or () for entry in entries))
        self.rules = tuple(entry.rule for entry in entries)
        self.shapes = tuple(tuple(piece.shape for piece in entry.pieces) for entry in entries)
        self.scales = tuple(
            tuple(piece.scale / outer_scale(entry) for piece in entry.pieces) for entry in entries
        )
        stacks: dict[Any, list[tuple[int, int]]] = {}
        for position, entry in enumerate(entries):
            for number, piece in enumerate(entry.pieces):
                stacks.setdefault((id(entry.rule), piece.batch[1:]), []).append((position, number))
        order = [member for members in stacks.values() for member in members]
        self.parents, self.numbers = zip(*order)
        self.batches = tuple(entries[position].pieces[number].batch for position, number in order)
        ends = list(accumulate(map(len, stacks.values())))
        self.stacks = tuple(tuple(range(a, b)) for a, b in zip([0, *ends], ends))
        firsts = [entries[members[0][0]] for members in stacks.values()]
        self.stack_rules = tuple(entry.rule for entry in firsts)
        self.labels = tuple(f"{entry.name}: the rule {entry.rule_name}" for entry in firsts)
        places = {
            member: (stack, place)
            for stack, members in enumerate(stacks.values())
            for place, member in enumerate(members)
        }
        homes = [[places[n, k] for k in range(len(e.pieces))] for n, e in enumerate(entries)]
        self.homes, self.places = zip(*(place for own in homes for place in own))
        ends = list(accumulate(map(len, homes)))
        self.children = tuple(tuple(range(a, b)) for a, b in zip([0, *ends], ends))

    def __call__(self, wholes: Tensors, rows: tuple[Any, ...]) -> tuple[Tensors, Tensors]:
        nested = each(_split, self.splits, self.keys, wholes)
        pieces = each(item, pick(nested, self.parents), self.numbers)
        pieces = each(ops.reshape, pieces, self.batches)
        stacks = each(ops.partial(pick, pieces), self.stacks)
        results = each(_transform, self.stack_rules, self.labels, stacks)
        nested = each(
            ops.partial(pick, each(item, pick(results, self.homes), self.places)), self.children
        )
        pairs = each(_scale, self.rules, nested, self.scales, rows)
        first, second = (0,) * len(pairs), (1,) * len(pairs)
        merged = each(_merge, self.merges, self.keys, each(item, pairs, first), self.shapes)
        return merged, each(item, pairs, second)


def _split(split: Any, key: Any, whole: Tensor) -> Tensors:
    return tuple(split(key, whole))


def _merge(merge: Any, key: Any, batches: Tensors, shapes: Any) -> Tensor:
    return merge(key, list(each(ops.reshape, batches, shapes)))


def _transform(rule: Any, label: str, batches: Tensors) -> Tensors:
    x = batches[0] if len(batches) == 1 else ops.concat(batches)
    result = rule.transform(x)
    check_shapes(label, "a batch", shape_of(result), x.shape)
    parts = parts_of(result.reshape(1, -1), each(ops.size, batches))
    return each(ops.reshape, parts, each(ops.shape, batches))


def _scale(rule: Any, batches: Tensors, scales: tuple[float, ...], rows: Any) -> tuple[Any, Any]:
    if rows is None:
        return each(_times, batches, scales), None
    # A parameter's row state holds the rows of its pieces side by side.
    states = parts_of(rows, each(ops.partial(_width, rows.shape[0]), batches))
    pairs = each(ops.partial(_normalize, rule), batches, scales, states)
    results, states = each(item, pairs, (0,) * len(pairs)), each(item, pairs, (1,) * len(pairs))
    return results, ops.concat(states, 1)


def _times(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _width(lead: int, x: Tensor) -> int:
    return x.shape[0] * x.shape[1] // lead


def _normalize(rule: Any, x: Tensor, scale: float, state: Tensor) -> tuple[Tensor, Tensor]:
    x, new = rule.normalize_rows(widen(x) * scale, state.reshape(x.shape[0], x.shape[1], 1))
    return x, new.reshape(state.shape)
