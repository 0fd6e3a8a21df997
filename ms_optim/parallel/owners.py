"""Who orthogonalises which matrix, and which tensors travel together. Plain Python.

Every rank works this out alone from the same layouts and costs, and so reaches the same answer.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

import numpy as np

from .layout import ShardLayout

# For each rank or replica group, the positions that it works on at one time.
Round = dict[int, list[int]]

# The compiler's work on a tuple grows with the square of its length. The first limit is for the
# tensors of one collective, and is higher since each collective has a latency of its own.
_MOST_IN_A_BUCKET, MOST_UPDATED_AT_ONCE = 64, 32
_TURNS, _LEAST_IN_A_TURN = 64, 1 << 20


def matrix_shape(layout: ShardLayout) -> tuple[int, ...]:
    """The shape of what an owner works on: the whole, or one rank's experts."""
    return layout.whole_shape if layout.gathered else layout.local_shape


def assign_owners(
    layouts: Sequence[ShardLayout], costs: Sequence[float], kinds: Sequence[Hashable] | None = None
) -> tuple[int, ...]:
    """Return the rank that transforms each position for the rank that `layouts` describe.

    The most expensive goes first, to the rank with the least work so far. Positions of one kind
    pass through the exchange together and ranks wait for each other there, so each kind is
    balanced in itself. Experts stay where they are: the choice is between the groups that hold a
    copy, and each member takes its shard.
    """
    kinds = kinds or [None] * len(layouts)
    world = max((layout.ranks.stop for layout in layouts), default=0)
    total = np.zeros(world)
    by_kind: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(world))
    owners = [0] * len(layouts)
    for position in sorted(range(len(layouts)), key=lambda i: -costs[i]):
        layout = layouts[position]
        size = 1 if layout.gathered else layout.shards
        loads = [_by_group(load, layout, size) for load in (total, by_kind[kinds[position]])]
        choice = int(np.lexsort([load.max(axis=1) for load in loads])[0])
        for load in loads:
            load[choice] += costs[position]
        owners[position] = (layout.ranks if layout.gathered else layout.replicas)[choice]
    return tuple(owners)


def assign_replica_groups(
    layouts: Sequence[ShardLayout], costs: Sequence[float], sizes: Sequence[int]
) -> tuple[range, ...]:
    """For `shard_state`: the group of ranks that keeps each position's state and updates it.

    Work and state are balanced together: the position with the largest fraction of either goes
    first, to the group whose larger fraction is then the least.
    """
    work = [
        cost / layout.shards if layout.gathered else cost for layout, cost in zip(layouts, costs)
    ]
    fractions = np.array([work, sizes], float).T
    fractions /= np.maximum(fractions.sum(axis=0), 1)
    loads = np.zeros((max((layout.ranks.stop for layout in layouts), default=0), 2))
    chosen = [range(0)] * len(layouts)
    for position in np.argsort(-fractions.max(axis=1), kind="stable"):
        layout = layouts[position]
        by_group = _by_group(loads, layout, layout.shards)
        # Only what it adds to counts: a bias has no work, and may go to the busiest rank.
        after = (by_group.max(axis=1) + fractions[position]) * (fractions[position] > 0)
        choice = int(np.lexsort([after.sum(axis=1), after.max(axis=1)])[0])
        by_group[choice] += fractions[position]
        chosen[position] = layout.ranks[choice * layout.shards :][: layout.shards]
    return tuple(chosen)


def plan_rounds(
    layouts: Sequence[ShardLayout], owners: Sequence[int], bucket_size: int
) -> list[Round]:
    """Divide positions of one kind into rounds, in which all owners work at the same time.

    In a round an owner gets `bucket_size` elements of whole matrices, or as many as the round's
    largest matrix has.
    """
    shapes = [matrix_shape(layout) for layout in layouts]
    queues: dict[int, deque[int]] = {owner: deque() for owner in sorted(set(owners))}
    for position in sorted(range(len(layouts)), key=lambda i: (-math.prod(shapes[i]), shapes[i])):
        queues[owners[position]].append(position)
    shards = layouts[0].shards if layouts[0].gathered else 1
    most = min(max(_MOST_IN_A_BUCKET // shards, 1), MOST_UPDATED_AT_ONCE)
    rounds = []
    while queues := {owner: queue for owner, queue in queues.items() if queue}:
        room = max(bucket_size, *(math.prod(shapes[queue[0]]) for queue in queues.values()))
        rounds.append({owner: _take(queue, shapes, room, most) for owner, queue in queues.items()})
    return rounds


def in_buckets(shapes: Sequence[tuple[int, ...]], bucket_size: int) -> list[list[int]]:
    """Runs of positions that have up to `bucket_size` elements, or are one tensor."""
    queue, buckets = deque(range(len(shapes))), []
    while queue:
        room = max(bucket_size, math.prod(shapes[queue[0]]))
        buckets.append(_take(queue, shapes, room, _MOST_IN_A_BUCKET))
    return buckets


def in_turns(shapes: Sequence[tuple[int, ...]], bucket_size: int) -> list[list[int]]:
    """Buckets for elementwise work, which is done on one after another.

    Larger ones spare no operators, so they are only as large as keeps their number, and the time
    to compile them, down. The smallest tensors go first: their gradients make room for the rest.
    Among equals the last go first, as their gradients are the first to exist.
    """
    sizes = list(map(math.prod, shapes))
    room = min(bucket_size, max(sum(sizes) // _TURNS, _LEAST_IN_A_TURN))
    queue, turns = deque(sorted(range(len(shapes)), key=lambda i: (sizes[i], -i))), []
    while queue:
        turns.append(sorted(_take(queue, shapes, max(room, sizes[queue[0]]), MOST_UPDATED_AT_ONCE)))
    return turns


def _take(queue: deque[int], shapes: Sequence[tuple[int, ...]], room: int, most: int) -> list[int]:
    taken: list[int] = []
    while queue and len(taken) < most and (room := room - math.prod(shapes[queue[0]])) >= 0:
        taken.append(queue.popleft())
    return taken


def _by_group(loads: np.ndarray, layout: ShardLayout, size: int) -> np.ndarray:
    """A view of the loads of the layout's ranks, with a row for each group of consecutive ones."""
    return loads[layout.ranks.start : layout.ranks.stop].reshape(-1, size, *loads.shape[1:])
