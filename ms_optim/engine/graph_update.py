"""The graph back end: the plan carried out in stock operators."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from ..tensors import widen
from ..tuples import each, pick
from .plan import Entry
from .settings import Settings
from .staged import Staged
from .state import State
from .subset import Subset, read, write


class GraphUpdate(nn.Cell):
    """`update(gradients, settings)` does one step."""

    def __init__(
        self,
        entries: Sequence[Entry],
        params: Sequence[Parameter],
        state: State,
        settings: Settings,
        adam: Any,
        muon: Any,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.global_step, self.first_step = settings.global_step, settings.first_step
        self.elementwise = self.staged = None
        if indices := [i for i, entry in enumerate(entries) if entry.rule in ("adam", "lamb")]:
            self.elementwise = _Elementwise(indices, params, state, settings, adam, muon is None)
        if indices := [i for i, entry in enumerate(entries) if entry.rule == "muon"]:
            self.staged = Staged(indices, params, state, settings, entries, muon, "graph")
            self.momenta, self.muon = self.staged.among(state.moments["muon_m"]), muon

    def construct(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Tensor:
        step = self.global_step + 1
        if self.elementwise is not None:
            self.elementwise(grads, values, (step - self.first_step).astype(ms.float32).reshape(()))
        if self.staged is not None:
            place = self.staged.momentum
            momentum = self.muon.momentum if place < 0 else values[place]
            own = each(widen, pick(grads, self.staged.indices))
            self.staged(each(ops.partial(self.muon.direction, momentum), own, self.momenta), values)
        ops.assign(self.global_step, step)
        return step


class _Elementwise(Subset):
    def __init__(
        self,
        indices: Sequence[int],
        params: Sequence[Parameter],
        state: State,
        settings: Settings,
        rule: Any,
        may_cycle: bool,
    ) -> None:
        super().__init__(indices, params, state, settings)
        self.rule, self.cycles = rule, may_cycle and settings.momentum >= 0
        self.m, self.v = self.among(state.moments["adam_m"]), self.among(state.moments["adam_v"])
        self.max_v = self.among(state.moments.get("adam_max_v", state.moments["adam_v"]))

    def construct(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...], step: Tensor) -> Any:
        beta1 = values[self.momentum] if self.cycles else self.rule.beta1
        shared = (
            beta1,
            self.rule.correction(beta1, step),
            self.rule.correction(self.rule.beta2, step),
        )
        state = self.weights, self.masters, self.m, self.v, self.max_v
        one = ops.partial(self.one, values, shared)
        return each(one, pick(grads, self.indices), self.rates, self.decays, *state)

    def one(
        self,
        values: tuple[Tensor, ...],
        shared: tuple[Any, ...],
        grad: Tensor,
        rate: int,
        decay: int,
        weight: Parameter,
        master: Parameter,
        m: Parameter,
        v: Parameter,
        max_v: Parameter,
    ) -> Tensor:
        p = read(weight, master)
        p = self.rule(p, widen(grad), (m, v, max_v), values[rate], values[decay], *shared)
        return write(weight, master, p)
