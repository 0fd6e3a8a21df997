"""Who orthogonalises which matrix, and which tensors travel together. Plain Python.

Every rank works this out alone from the same layouts and costs, and so reaches the same answer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .layout import ShardLayout

# Tensors share a collective up to this many elements (32 MiB). Beyond it the latency saved is
# nothing beside the copy into the shared buffer.
BUCKET_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Transfer:
    """One collective over `ranks`. It carries the tensors at `positions`, from `root` if any."""

    ranks: tuple[int, ...]
    positions: tuple[int, ...]
    root: int | None = None


def matrix_shape(layout: ShardLayout) -> tuple[int, ...]:
    """The shape of what an owner works on: the whole, or one rank's experts."""
    return layout.whole_shape if layout.gathered else layout.local_shape


def assign_owners(layouts: Sequence[ShardLayout], costs: Sequence[float]) -> tuple[int, ...]:
    """Return the rank that orthogonalises each position for the rank that `layouts` describe.

    The dearest goes first, to the rank with the least work so far. Experts stay where they are, so
    for them the choice is between the groups that hold a copy, and each member takes its shard.
    """
    owners = [0] * len(layouts)
    loads = np.zeros(len(layouts[0].ranks) if layouts else 0)
    for position in sorted(range(len(layouts)), key=lambda i: (_team(layouts[i]) == 1, -costs[i])):
        layout = layouts[position]
        teams = loads.reshape(-1, _team(layout))
        choice = int(teams.max(axis=1).argmin())
        teams[choice] += costs[position]
        owners[position] = _receivers(layout)[choice]
    return tuple(owners)


def plan_gathers(layouts: Sequence[ShardLayout], owners: Sequence[int]) -> list[Transfer]:
    """The collectives that bring shards to their owners. Only an owner's own group takes part."""
    routes = {
        position: (layout.group, None)
        for position, layout in enumerate(layouts)
        if layout.gathered and owners[position] in layout.group
    }
    return _in_buckets(routes, layouts)


def plan_shares(layouts: Sequence[ShardLayout], owners: Sequence[int]) -> list[Transfer]:
    """The collectives that take each owner's results to the ranks that need them."""
    routes = {
        position: (_receivers(layout), owners[position])
        for position, layout in enumerate(layouts)
        if len(_receivers(layout)) > 1
    }
    return _in_buckets(routes, layouts)


def _team(layout: ShardLayout) -> int:
    return 1 if layout.gathered else layout.shards


def _receivers(layout: ShardLayout) -> tuple[int, ...]:
    return tuple(layout.ranks) if layout.gathered else layout.replicas


def _in_buckets(
    routes: Mapping[int, tuple[tuple[int, ...], int | None]], layouts: Sequence[ShardLayout]
) -> list[Transfer]:
    # Any two ranks list the collectives that they have in common in the same order.
    transfers: list[Transfer] = []
    filled = 0
    for position in sorted(routes, key=lambda i: (len(routes[i][0]), routes[i][1] or 0)):
        ranks, root = routes[position]
        size = math.prod(matrix_shape(layouts[position]))
        last = transfers[-1] if transfers else None
        if last and (last.ranks, last.root) == (ranks, root) and filled + size <= BUCKET_ELEMENTS:
            transfers[-1] = Transfer(ranks, (*last.positions, position), root)
            filled += size
        else:
            transfers.append(Transfer(ranks, (position,), root))
            filled = size
    return transfers
