"""What an owner does with whole matrices: split → transform → scale → merge."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from .. import aclnn
from ..tensors import parts_of, widen
from ..tuples import column, each, item, pick
from .plan import Entry
from .rule import Tensors
from .subset import check_shapes, shape_of


def outer_scale(entry: Entry) -> float:
    """The part of the pieces' scales that is left to the last stage, where it costs nothing."""
    folds = hasattr(entry.rule.apply, "takes_scale_in_rate") and not entry.row_slot
    return entry.pieces[-1].scale if folds else 1.0


@ms.jit_class
class Transform:
    """`transform(wholes, rows)` gives the entries' updates, and their new row state.

    Parameters that are cut alike, such as one weight of many layers, are first stacked into a
    block, so that neither the operators nor the time to compile them grow with their number. Then
    the blocks' pieces of one shape and rule go through `rule.transform` as one batch.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        blocks, self.block_places = _grouped([_likeness(entry) for entry in entries])
        self.blocks = tuple(map(tuple, blocks))
        firsts: list[Any] = [entries[block[0]] for block in blocks]
        counts = [len(block) for block in blocks]
        splitters = [entry.splitter.for_stack(n) for entry, n in zip(firsts, counts)]
        self.splits, self.merges, self.keys = zip(*splitters)
        self.counts, self.rules = tuple(counts), tuple(entry.rule for entry in firsts)
        self.has_rows = bool(firsts[0].row_slot)
        self.scales = tuple(
            tuple(piece.scale / outer_scale(entry) for piece in entry.pieces) for entry in firsts
        )
        self.batches = tuple(
            tuple((n * piece.batch[0], *piece.batch[1:]) for piece in entry.pieces)
            for entry, n in zip(firsts, counts)
        )
        self.shapes = tuple(
            batches if n > 1 else tuple(piece.shape for piece in entry.pieces)
            for entry, n, batches in zip(firsts, counts, self.batches)
        )
        pieces = [(b, k) for b, batches in enumerate(self.batches) for k in range(len(batches))]
        self.piece_places = tuple(zip(*pieces))
        stacks, self.stack_places = _grouped(
            [(id(self.rules[b]), self.batches[b][k][1:]) for b, k in pieces]
        )
        self.stacks = tuple(map(tuple, stacks))
        leaders = [firsts[pieces[stack[0]][0]] for stack in stacks]
        self.stack_rules = tuple(entry.rule for entry in leaders)
        self.labels = tuple(f"{entry.name}: the rule {entry.rule_name}" for entry in leaders)
        ends = list(accumulate(map(len, self.batches)))
        self.children = tuple(tuple(range(a, b)) for a, b in zip([0, *ends], ends))

    def __call__(self, wholes: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
        blocks = each(ops.partial(_stacked, wholes), self.blocks)
        pieces = _at(each(_split, self.splits, self.keys, blocks, self.batches), self.piece_places)
        results = each(ops.partial(_transform, pieces), self.stack_rules, self.labels, self.stacks)
        nested = each(ops.partial(pick, _at(results, self.stack_places)), self.children)
        if self.has_rows:
            states = each(ops.partial(_stacked, rows), self.blocks)
            pairs = each(_normalized, self.rules, nested, self.scales, states)
            nested, rows = column(pairs, 0), self.unstacked(column(pairs, 1))
        else:
            nested = each(_scaled, nested, self.scales)
        return self.unstacked(each(_merge, self.merges, self.keys, nested, self.shapes)), rows

    def unstacked(self, blocks: Tensors) -> Tensors:
        return _at(each(_unstacked, blocks, self.counts), self.block_places)


def _likeness(entry: Entry) -> Any:
    splitter: Any = entry.splitter
    key = splitter.key if splitter.is_data else entry.index
    return id(entry.rule), key, tuple(piece.scale for piece in entry.pieces)


def _grouped(keys: Sequence[Any]) -> tuple[list[list[int]], tuple[tuple[int, ...], ...]]:
    """The positions of equal keys; and for each position, its group and its place in that."""
    groups: dict[Any, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    places = {p: (g, n) for g, group in enumerate(groups.values()) for n, p in enumerate(group)}
    return list(groups.values()), tuple(zip(*(places[p] for p in range(len(keys)))))


def _at(nested: tuple[Tensors, ...], places: Any) -> Tensors:
    return each(item, pick(nested, places[0]), places[1])


def _stacked(tensors: Tensors, positions: tuple[int, ...]) -> Tensor:
    return tensors[positions[0]] if len(positions) == 1 else ops.concat(pick(tensors, positions))


def _unstacked(block: Tensor, count: int) -> Tensors:
    return (block,) if count == 1 else aclnn.split(block, 0, count)


def _split(split: Any, key: Any, block: Tensor, batches: Any) -> Tensors:
    return each(ops.reshape, tuple(split(key, block)), batches)


def _merge(merge: Any, key: Any, batches: Tensors, shapes: Any) -> Tensor:
    return merge(key, list(each(ops.reshape, batches, shapes)))


def _transform(pieces: Tensors, rule: Any, label: str, positions: tuple[int, ...]) -> Tensors:
    x = _stacked(pieces, positions)
    result = rule.transform(x)
    check_shapes(label, "a batch", shape_of(result), x.shape)
    if len(positions) == 1:
        return (result,)
    batches = pick(pieces, positions)
    parts = parts_of(result.reshape(1, -1), each(ops.size, batches))
    return each(ops.reshape, parts, each(ops.shape, batches))


def _scaled(batches: Tensors, scales: tuple[float, ...]) -> Tensors:
    return each(_times, batches, scales)


def _times(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _normalized(rule: Any, batches: Tensors, scales: Any, rows: Tensor) -> tuple[Tensors, Tensor]:
    # Row state holds the rows of a parameter's pieces side by side.
    states = parts_of(rows, each(ops.partial(_width, rows.shape[0]), batches))
    pairs = each(ops.partial(_normalize, rule), batches, scales, states)
    return column(pairs, 0), ops.concat(column(pairs, 1), 1)


def _width(lead: int, x: Tensor) -> int:
    return x.shape[0] * x.shape[1] // lead


def _normalize(rule: Any, x: Tensor, scale: float, state: Tensor) -> tuple[Tensor, Tensor]:
    x, new = rule.normalize_rows(widen(x) * scale, state.reshape(x.shape[0], x.shape[1], 1))
    return x, new.reshape(state.shape)
