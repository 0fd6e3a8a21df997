"""Move matrices to their owners and the results back. Nothing here knows what owners compute."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from .collectives import AllGather, Broadcast
from .layout import ShardLayout
from .owners import Transfer, assign_owners, matrix_shape, plan_gathers, plan_shares

Tensors = tuple[Tensor, ...]


class Exchange(nn.Cell):
    """The communication of one sharded step, on float32 tensors.

        mine, sent = exchange.gather(shards)
        wholes = exchange.share(tuple(work(matrix) for matrix in mine), sent)
        shards = exchange.cut(wholes)

    Each position has one owner among all ranks that hold it, so replicas must pass equal shards.
    A shard that is not `gathered` counts as a whole.

    Args:
        layouts: The layout at each position.
        costs: The work at each position, for one whole. Owners are balanced by it.

    Attributes:
        owners: The rank that works on each position.
        owned: The positions that this rank works on, in rising order.
    """

    def __init__(self, layouts: Sequence[ShardLayout], costs: Sequence[float]) -> None:
        super().__init__()
        self.owners = assign_owners(layouts, costs)
        self.owned = tuple(i for i, layout in enumerate(layouts) if self.owners[i] == layout.rank)
        self.gathers = nn.CellList(
            [_Gather(t, layouts, self.owned) for t in plan_gathers(layouts, self.owners)]
        )
        self.shares = nn.CellList(
            [_Share(t, layouts, self.owned) for t in plan_shares(layouts, self.owners)]
        )
        # A stage lays its inputs and its collectives' results end to end, then picks from those.
        arrived = [*range(len(layouts)), *(i for cell in self.gathers for i in cell.owned)]
        self.gather_picks = _last_places(arrived, self.owned)
        arrived = [*self.owned, *(i for cell in self.shares for i in cell.positions)]
        self.share_picks = _last_places(arrived, range(len(layouts)))
        self.windows = tuple(
            (tuple(s.start for s in layout.slices), layout.local_shape) if layout.gathered else None
            for layout in layouts
        )

    def gather(self, shards: Tensors) -> tuple[Tensors, Any]:
        """From this rank's shard of every position, the wholes of the positions in `owned`.

        Also returns a token for `share`, which keeps the collectives in order.
        """
        arrived, sent = shards, shards
        for cell in self.gathers:
            wholes, sent = cell(shards, sent)
            arrived += wholes
        return tuple([arrived[place] for place in self.gather_picks]), sent

    def share(self, results: Tensors, sent: Any) -> Tensors:
        """From the results for the positions in `owned`, the whole result of every position."""
        # A rank that waited for others before it did its own work would make owners take turns.
        arrived, sent = results, (sent,) + results
        for cell in self.shares:
            wholes, sent = cell(results, sent)
            arrived += wholes
        return tuple([ops.depend(arrived[place], sent) for place in self.share_picks])

    def cut(self, wholes: Tensors) -> Tensors:
        """From the whole of every position, this rank's shards."""
        return tuple([_cut(whole, window) for whole, window in zip(wholes, self.windows)])


class _Gather(nn.Cell):
    """One collective that collects shards; it returns the wholes that this rank owns."""

    def __init__(
        self, transfer: Transfer, layouts: Sequence[ShardLayout], owned: Sequence[int]
    ) -> None:
        super().__init__()
        self.positions = transfer.positions
        self.owned = tuple(i for i in self.positions if i in owned)
        spans = dict(zip(self.positions, _spans([layouts[i].local_shape for i in self.positions])))
        self.recipes = tuple(spans[i] + _assembly(layouts[i]) for i in self.owned)
        self.all_gather = AllGather(transfer.ranks)

    def construct(self, shards: Tensors, after: Any) -> tuple[Tensors, Tensor]:
        rows = self.all_gather(ops.concat([shards[i].reshape(-1) for i in self.positions]), after)
        return tuple([_assemble(rows, recipe) for recipe in self.recipes]), rows


class _Share(nn.Cell):
    """One collective that spreads some of one owner's results."""

    def __init__(
        self, transfer: Transfer, layouts: Sequence[ShardLayout], owned: Sequence[int]
    ) -> None:
        super().__init__()
        assert transfer.root is not None
        self.positions = transfer.positions
        self.sources = tuple(owned.index(i) for i in self.positions if i in owned)
        self.shapes = tuple(matrix_shape(layouts[i]) for i in self.positions)
        self.spans = _spans(self.shapes)
        self.broadcast = Broadcast(transfer.ranks, transfer.root)

    def construct(self, results: Tensors, after: Any) -> tuple[Tensors, Tensor]:
        if self.sources:
            vector = ops.concat([results[i].reshape(-1) for i in self.sources])
        else:
            vector = ops.zeros((self.spans[-1][1],), ms.float32)
        vector = self.broadcast(vector, after)
        parts = [vector[span[0] : span[1]] for span in self.spans]
        return tuple([part.reshape(shape) for part, shape in zip(parts, self.shapes)]), vector


def _spans(shapes: Sequence[tuple[int, ...]]) -> tuple[tuple[int, int], ...]:
    ends = list(accumulate(math.prod(shape) for shape in shapes))
    return tuple(zip([0, *ends], ends))


def _last_places(arrived: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    places = {position: place for place, position in enumerate(arrived)}
    return tuple(places[position] for position in wanted)


def _assembly(layout: ShardLayout) -> tuple[tuple[int, ...], ...]:
    """How shards in rank order become the whole: a shape, a permutation and the whole's shape."""
    axes = [0, *range(2, 2 + len(layout.local_shape))]
    axes.insert(layout.tp_dim + 1 if layout.tp_dim else 0, 1)
    return (layout.op, layout.tp, *layout.local_shape), tuple(axes), layout.whole_shape


def _assemble(rows: Tensor, recipe: tuple) -> Tensor:
    start, stop, stacked, axes, shape = recipe
    return ops.transpose(rows[:, start:stop].reshape(stacked), axes).reshape(shape)


def _cut(whole: Tensor, window: tuple | None) -> Tensor:
    return whole if window is None else ops.slice(whole, window[0], window[1])
