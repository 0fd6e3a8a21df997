"""The matrix stage: direction → gather → transform → scatter → share → apply.

It runs in rounds, one after another, so that a rank holds one bucket of whole matrices at a time.
The ranks whose shards make one whole are a team. Teams are replicas of each other: each takes a
part of a round, and then shares its results with the others.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from ..parallel import Exchange, ShardLayout, shapes_are_global
from ..parallel.exchange import Share
from ..parallel.local import LocalView
from ..parallel.owners import assign_owners, plan_rounds
from ..tensors import cast
from ..tuples import each, pick
from .plan import Entry
from .row_state import RowState
from .rule import Tensors
from .settings import Settings
from .state import State
from .subset import Subset
from .transform import Transform, outer_scale


def shares_work(entries: Sequence[Entry]) -> bool:
    """Whether matrices have owners. Otherwise each data-parallel rank updates its own copy."""
    return shapes_are_global() or any(e.layout.sharded for e in entries if e.needs_matrices)


def plan_matrices(
    entries: Sequence[Entry],
    state: State,
    settings: Settings,
    *,
    shared: bool,
    advanced: set[int],
    bucket_size: int,
) -> tuple[list["Round"], dict[str, int]]:
    """The rounds, in an order that all ranks agree on, and each matrix's owner by name.

    Args:
        advanced: The indices of the parameters whose direction comes in place of the gradient.
    """
    layouts = [entry.state_layout if shared else _alone(entry.layout) for entry in entries]
    kinds = [_kind(entry) for entry in entries]
    owners = _owners(entries, layouts)
    rounds = []
    for kind in sorted(set(kinds)):
        members = [n for n, other in enumerate(kinds) if other == kind]
        for plan in plan_rounds(
            [layouts[n] for n in members], [owners[n] for n in members], bucket_size
        ):
            teams: dict[int, list[int]] = {}
            for owner, positions in plan.items():
                team = layouts[members[0]].ranks.index(owner) // layouts[members[0]].shards
                teams.setdefault(team, []).extend(members[position] for position in positions)
            parts = [
                Part(
                    [entries[n] for n in own],
                    [layouts[n] for n in own],
                    team,
                    state,
                    settings,
                    advanced,
                )
                for team, own in teams.items()
            ]
            rounds.append(Round(parts, [[owners[n] for n in own] for own in teams.values()], state))
    return rounds, {entry.name: owners[n] for n, entry in enumerate(entries) if shared}


@ms.jit_class
class Part:
    """The parameters that one team transforms in a round. Every rank advances and applies them."""

    def __init__(
        self,
        entries: Sequence[Entry],
        layouts: Sequence[ShardLayout],
        team: int,
        state: State,
        settings: Settings,
        advanced: set[int],
    ) -> None:
        self.entries, self.layouts = entries, layouts
        self.subset = Subset(entries, state, settings)
        self.view = LocalView([entry.name for entry in entries], layouts)
        self.scales = tuple(map(outer_scale, entries))
        self.sent, self.returned = _dtypes(entries[0])
        replicas = layouts[0].replicas
        self.is_own, self.share = replicas[team] == layouts[0].rank, None
        if len(replicas) > 1:
            shapes = [layout.local_shape for layout in layouts]
            self.share = Share(shapes, replicas, replicas[team], self.returned)
        rest = [n for n, entry in enumerate(entries) if entry.index not in advanced]
        self.rest, self.advancing = tuple(rest), Subset([entries[n] for n in rest], state, settings)
        self.places = tuple(
            len(entries) + rest.index(n) if n in rest else n for n in range(len(entries))
        )

    def directions(self, grads: Tensors, step: Tensor, factor: Any, zero: Tensor) -> Tensors:
        found = (
            self.advancing.directions(pick(grads, self.rest), step, factor, zero)
            if self.rest
            else ()
        )
        if len(found) == len(grads):
            return found
        return pick(each(ops.partial(_after, zero), grads) + found, self.places)

    def finish(
        self, updates: Tensors, grads: Tensors, values: Tensors, step: Any, factor: Any, zero: Any
    ) -> Any:
        if not self.is_own:
            self.directions(grads, step, factor, zero)  # for the state alone
        if self.share is not None:
            updates, zero = self.share(updates, zero)
        updates = self.view.whole(step, updates)
        return ops.depend(zero, self.subset.apply(updates, self.scales, values, zero))


@ms.jit_class
class Round:
    """`round(grads, values, step, factor, zero)` updates the parameters at `indices`."""

    def __init__(
        self, parts: Sequence[Part], owners: Sequence[Sequence[int]], state: State
    ) -> None:
        self.parts, self.indices = tuple(parts), tuple(part.subset.indices for part in parts)
        self.own = next((n for n, part in enumerate(parts) if part.is_own), None)
        self.exchange: Any = None
        owned: Sequence[Entry] = ()
        if self.own is not None:
            part = parts[self.own]
            owned = part.entries
            if part.layouts[0].gathered:
                self.exchange = Exchange(part.layouts, owners[self.own], part.returned)
                owned = [part.entries[position] for position in self.exchange.owned]
        self.transform: Any = Transform(owned) if owned else None
        entries = [entry for part in parts for entry in part.entries]
        shared = len(parts[0].layouts[0].ranks) > 1
        self.rows: Any = RowState(entries, owned, state, shared) if entries[0].row_slot else None

    def __call__(self, grads: Any, values: Tensors, step: Any, factor: Any, zero: Any) -> Tensor:
        updates, rows = (), ()  # type: Tensors, Tensors
        if self.own is not None:
            part = self.parts[self.own]
            updates = part.directions(grads[self.own], step, factor, zero)
            updates = part.view.local(step, each(ops.partial(cast, part.sent), updates))
            if self.exchange is not None:
                updates, zero = self.exchange.gather(updates, zero)
            if self.transform is not None:
                if self.rows is None:
                    updates = self.transform(updates, ())[0]
                else:
                    updates, rows = self.transform(updates, self.rows.read())
                updates = each(ops.partial(cast, part.returned), updates)
            if self.exchange is not None:
                updates, zero = self.exchange.scatter(updates, zero)
            # A rank that waited for others before it did its own work would make teams take turns.
            zero = ops.depend(zero, updates)
        if self.rows is not None:
            zero = self.rows.write(rows, zero)
        for part, own in zip(self.parts, grads):
            zero = part.finish(updates, own, values, step, factor, zero)
        return zero


def _owners(entries: Sequence[Entry], layouts: Sequence[ShardLayout]) -> dict[int, int]:
    """Each position's owner. Ranks that exchange with each other must reach the same answer.

    With `shard_state` they keep different parameters, and have in common only those that are
    spread over the same ranks. So only those are balanced together.
    """
    owners: dict[int, int] = {}
    for ranks in {layout.ranks for layout in layouts}:
        own = [n for n, layout in enumerate(layouts) if layout.ranks == ranks]
        costs, kinds = [entries[n].cost for n in own], [_kind(entries[n]) for n in own]
        owners.update(zip(own, assign_owners([layouts[n] for n in own], costs, kinds)))
    return owners


def _after(zero: Tensor, grad: Tensor) -> Tensor:
    return ops.depend(grad, zero)


def _alone(layout: ShardLayout) -> ShardLayout:
    return replace(layout, ranks=range(layout.rank, layout.rank + 1))


def _dtypes(entry: Entry) -> tuple[Any, Any]:
    """The types in which directions go out and updates come back."""
    dtype = entry.rule.transform_dtype
    return dtype, ms.float32 if entry.row_slot else dtype


def _kind(entry: Entry) -> tuple[Any, ...]:
    """What the parameters of a round have in common."""
    layout = entry.layout
    return layout.shards, layout.gathered, bool(entry.row_slot), str(_dtypes(entry))
