"""Keeping a matrix rule's row state the same on all ranks, when only an owner can advance it."""

import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from .. import aclnn
from ..parallel import group_name
from ..parallel.collectives import zeros
from ..parallel.local import Anchor
from ..tensors import parts_of
from ..tuples import each, pick
from .plan import Entry
from .rule import Tensors
from .state import State, row_layout


@ms.jit_class
class RowState:
    """The row state of one round's `entries`, of which this rank transforms the `owned`."""

    def __init__(
        self, entries: Sequence[Entry], owned: Sequence[Entry], state: State, shared: bool
    ) -> None:
        self.states = tuple(state.rows[entry.index] for entry in entries)
        self.shapes = tuple(tuple(rows.shape) for rows in self.states)
        self.sizes = tuple(map(math.prod, self.shapes))
        self.own = tuple(state.rows[entry.index] for entry in owned)
        self.windows = tuple((_first_matrix(entry), entry.row_shape) for entry in owned)
        ranks = row_layout(entries[0]).replicas
        self.sum = ops.AllReduce(group=group_name(ranks)) if shared and len(ranks) > 1 else None
        # A rank sends what it has advanced, and zeros in the gaps between.
        starts = {entry.index: sum(self.sizes[:n]) for n, entry in enumerate(entries)}
        gaps: list[int] = []
        order, end = [], 0
        for number, (entry, (first, shape)) in enumerate(zip(owned, self.windows)):
            start = starts[entry.index] + first * shape[1]
            if start > end:
                order.append(len(owned) + len(gaps))
                gaps.append(start - end)
            order.append(number)
            end = start + math.prod(shape)
        if end < sum(self.sizes):
            order.append(len(owned) + len(gaps))
            gaps.append(sum(self.sizes) - end)
        self.gaps, self.order, self.anchor = tuple(gaps), tuple(order), Anchor()

    def read(self) -> Tensors:
        return each(ops.partial(_window, self.anchor), self.own, self.windows)

    def write(self, advanced: Tensors, zero: Tensor) -> Tensor:
        if self.sum is not None:
            parts = each(_flat, advanced) if advanced else ()
            if self.gaps:
                parts = parts + each(ops.partial(zeros, zero, ms.float32), self.gaps)
            total = self.sum(ops.depend(ops.concat(pick(parts, self.order)), zero))
            advanced = each(ops.reshape, parts_of(total.reshape(1, -1), self.sizes), self.shapes)
        return ops.depend(zero, each(aclnn.assign, self.states, advanced))


def _first_matrix(entry: Entry) -> int:
    """Where this rank's experts start in a state that holds all of them."""
    if row_layout(entry).local_shape == entry.row_shape:
        return 0
    return entry.layout.slices[0].start // entry.layout.local_shape[0] * entry.row_shape[0]


def _window(anchor: Any, state: Tensor, window: Any) -> Tensor:
    (first, shape), state = window, anchor(state.value())
    return state if state.shape == shape else aclnn.narrow(state, 0, first, shape[0])


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1)
