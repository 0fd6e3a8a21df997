"""Muon from the direction on: gather → split → orthogonalise → scale → merge → apply.

The graph back end always comes this way. The native one does so for sharded runs, and for a split
that does more than pick rows; otherwise its kernel does all of this in one call.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from ..newton_schulz.batches import for_batches
from ..newton_schulz.iteration import Iteration
from ..parallel import Exchange, shapes_are_global
from ..tuples import each, pick
from .plan import Entry
from .settings import Settings
from .state import State
from .subset import Subset, read, write

Tensors = tuple[Tensor, ...]


class Staged(Subset):
    """`staged(directions, settings)` updates the Muon parameters at `indices`."""

    def __init__(
        self,
        indices: Sequence[int],
        params: Sequence[Parameter],
        state: State,
        settings: Settings,
        entries: Sequence[Entry],
        rule: Any,
        backend: str,
    ) -> None:
        super().__init__(indices, params, state, settings)
        own = [entries[index] for index in indices]
        self.rule = rule
        neurons = [state.neurons[index] for index in indices if state.neurons]
        kind = _AutoParallel if shapes_are_global() else _Updates
        self.updates = kind(own, neurons, rule, backend)

    def construct(self, directions: Tensors, values: Tensors) -> Any:
        targets = self.rates, self.decays, self.weights, self.masters
        return each(ops.partial(self.one, values), self.updates(directions), *targets)

    def one(
        self, values: Tensors, x: Tensor, rate: int, decay: int, weight: Parameter, master: Any
    ) -> Tensor:
        p = self.rule.apply_update(read(weight, master), x, values[rate], values[decay])
        return write(weight, master, p)


class _Updates(nn.Cell):
    """From this rank's shards of the directions, its shards of the updates."""

    def __init__(
        self, entries: Sequence[Entry], neurons: Sequence[Parameter], rule: Any, backend: str
    ) -> None:
        super().__init__(auto_prefix=False)
        self.exchange: Any = None
        owned = entries
        if any(entry.layout.sharded for entry in entries):
            self.exchange = Exchange([e.layout for e in entries], [e.cost for e in entries])
            owned = [entries[position] for position in self.exchange.owned]
        self.orthogonalize: Any = _Orthogonalize(owned, rule, backend) if owned else None
        # Every rank evens the rows out, so that NorMuon's state does not depend on the owners.
        self.even_out: Any = _EvenOut(entries, neurons, rule) if neurons else None

    def construct(self, directions: Tensors) -> Tensors:
        wholes, sent = directions, None
        if self.exchange is not None:
            wholes, sent = self.exchange.gather(directions)
        if self.orthogonalize is not None:
            wholes = self.orthogonalize(wholes)
        if self.exchange is not None:
            wholes = self.exchange.share(wholes, sent)
        if self.even_out is not None:
            wholes = self.even_out(wholes)
        return wholes if self.exchange is None else self.exchange.cut(wholes)


class _Splitting(nn.Cell):
    """Between whole parameters and their pieces, each as (batch, rows, columns)."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        super().__init__(auto_prefix=False)
        self.positions = tuple(range(len(entries)))
        self.names = tuple(entry.name for entry in entries)
        self.splits: Any = tuple(entry.split for entry in entries)
        self.merges: Any = tuple(entry.merge for entry in entries)
        self.shapes = tuple(tuple(piece.shape for piece in entry.pieces) for entry in entries)
        self.batches = tuple(tuple(piece.batch for piece in entry.pieces) for entry in entries)

    def split(self, position: int, whole: Tensor) -> Tensors:
        pieces = self.splits[position](self.names[position], whole)
        return each(ops.reshape, tuple(pieces), self.batches[position])

    def merge(self, position: int, batches: Tensors) -> Tensor:
        pieces = each(ops.reshape, batches, self.shapes[position])
        return self.merges[position](self.names[position], list(pieces))


class _Orthogonalize(_Splitting):
    def __init__(self, entries: Sequence[Entry], rule: Any, backend: str) -> None:
        super().__init__(entries)
        pieces = [piece for entry in entries for piece in entry.pieces]
        self.iterate = for_batches([p.batch for p in pieces], rule.triples, rule.precision, backend)
        self.scales = tuple(piece.scale for piece in pieces)
        counts = [len(entry.pieces) for entry in entries]
        self.parents = tuple(position for position, n in enumerate(counts) for _ in range(n))
        self.numbers = tuple(number for count in counts for number in range(count))
        ends = list(accumulate(counts))
        self.children = tuple(tuple(range(end - n, end)) for end, n in zip(ends, counts))

    def construct(self, wholes: Tensors) -> Tensors:
        nested = each(self.split, self.positions, wholes)
        pieces = each(ops.partial(_piece, nested), self.parents, self.numbers)
        results = each(ops.mul, self.iterate(pieces), self.scales)
        return each(self.merge, self.positions, each(ops.partial(pick, results), self.children))


def _piece(nested: tuple[Tensors, ...], parent: int, number: int) -> Tensor:
    return nested[parent][number]


class _EvenOut(_Splitting):
    """NorMuon. A parameter's state holds the rows of its pieces side by side."""

    def __init__(self, entries: Sequence[Entry], neurons: Sequence[Parameter], rule: Any) -> None:
        super().__init__(entries)
        self.neurons, self.rule = ParameterTuple(neurons), rule

    def construct(self, wholes: Tensors) -> Tensors:
        return each(self.one, self.positions, wholes, self.neurons)

    def one(self, position: int, whole: Tensor, state: Parameter) -> Tensor:
        pieces, means, start = (), (), 0  # type: Tensors, Tensors, int
        for x in self.split(position, whole):
            width = x.shape[0] * x.shape[1] // state.shape[0]
            mean = ops.slice(state, (0, start), (state.shape[0], width))
            x, mean = self.rule.even_out(x, mean.reshape(x.shape[0], x.shape[1], 1))
            pieces, means = pieces + (x,), means + (mean.reshape(-1, width),)
            start += width
        ops.assign(state, ops.concat(means, 1))
        return self.merge(position, pieces)


class _AutoParallel(nn.Cell):
    """`_Updates` where MindSpore shards the parameters, and shapes are global while it traces.

    `ops.Morph` puts off what needs local shapes. It takes no side effects, so NorMuon stays
    outside. Experts are split outside too, since a model's split names their whole number.
    """

    def __init__(
        self, entries: Sequence[Entry], neurons: Sequence[Parameter], rule: Any, backend: str
    ) -> None:
        super().__init__(auto_prefix=False)
        stays = [entry.layout.sharded and entry.layout.whole_matrices for entry in entries]
        self.experts = tuple(position for position, flag in enumerate(stays) if flag)
        self.others = tuple(position for position, flag in enumerate(stays) if not flag)
        self.places = tuple(map((self.others + self.experts).index, range(len(entries))))
        self.local = _Updates([entries[i] for i in self.others], (), rule, backend)
        self.in_place = _Splitting([entries[i] for i in self.experts])
        self.scales = tuple(tuple(p.scale for p in entries[i].pieces) for i in self.experts)
        self.iteration = Iteration(rule.triples, rule.precision)
        self.even_out: Any = _EvenOut(entries, neurons, rule) if neurons else None
        self.deferred_updates = _morph(self.local_updates)
        self.deferred_iteration = _morph(self.iteration.construct)

    def construct(self, directions: Tensors) -> Tensors:
        updates = self.deferred_updates(pick(directions, self.others)) if self.others else ()
        if self.experts:
            own = pick(directions, self.experts)
            updates = updates + each(self.expert, self.in_place.positions, own, self.scales)
        updates = pick(updates, self.places)
        return updates if self.even_out is None else self.even_out(updates)

    def local_updates(self, shards: Tensors) -> Tensors:
        return self.local(shards)

    def expert(self, position: int, direction: Tensor, scales: tuple[float, ...]) -> Tensor:
        results = each(self.deferred_iteration, self.in_place.split(position, direction))
        return self.in_place.merge(position, each(ops.mul, results, scales))


def _morph(function: Any) -> ops.Morph:
    return ops.Morph(function, _same, _same).add_prim_attr("self_define_shard", True)


def _same(value: Any) -> Any:
    return value
