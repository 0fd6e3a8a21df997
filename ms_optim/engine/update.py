"""One update: each parameter goes to the native kernel, the elementwise stage or the matrix one."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from .. import aclnn, checks
from ..native.plan import has_kernel
from ..offload.moments import InFile
from ..parallel.local import Anchor
from ..parallel.owners import in_turns
from ..tuples import each, pick
from . import hyperparameters
from .fused import is_fused
from .matrices import plan_matrices, shares_work
from .native_update import NativeUpdate
from .plan import Entry
from .rule import Tensors
from .settings import Settings
from .state import State
from .subset import Subset, scaled

_LAST_STEP = checks.INT32_MAX - 2  # the count stops here; schedules add up to two to it


class Update(nn.Cell):
    """`update(gradients, values, factor)` does one step, given the result of the settings.

    The gradients are multiplied by `factor` as their turn comes, unless it is None.

    It returns a float32 zero, which exists once the step is done.

    Attributes:
        runs_on: What runs each parameter that this rank updates, by its index.
        owners: Where ranks share the work, the one that transforms each matrix, by name.
        is_one_kernel: Whether the native kernel is the whole step.
    """

    def __init__(
        self, entries: Sequence[Entry], state: State, settings: Settings, bucket_size: int
    ) -> None:
        super().__init__(auto_prefix=False)
        self.global_step, self.first_step = settings.global_step, settings.first_step
        self.no_decay = (Tensor(np.float32(0)),)
        shared, own = shares_work(entries), [entry for entry in entries if entry.updated_here]
        momenta = _scheduled_momenta(own, settings)
        whole = [entry for entry in own if _is_native(entry, state, shared)]
        self.runs_on = dict.fromkeys((entry.index for entry in whole), "native")
        rest = [entry for entry in own if entry.index not in self.runs_on]
        advanced = [entry for entry in rest if _is_in_file(entry, state)]
        self.native: Any = None
        if whole or advanced:
            self.native = NativeUpdate(whole, advanced, state, settings, momenta)
        self.anchor = Anchor()
        self.is_one_kernel = bool(whole) and not rest
        self.runs_on.update((entry.index, _describe(entry, state)) for entry in rest)

        rest = self._following_momenta(rest, momenta)
        plain = [entry for entry in rest if not entry.needs_matrices]
        turns = in_turns([entry.layout.local_shape for entry in plain], bucket_size)
        self.subsets = tuple(Subset([plain[n] for n in turn], state, settings) for turn in turns)
        rounds, self.owners = plan_matrices(
            [entry for entry in rest if entry.needs_matrices],
            state,
            settings,
            shared=shared,
            advanced={entry.index for entry in advanced},
            bucket_size=bucket_size,
        )
        self.rounds = tuple(rounds)
        # The kernel's directions follow the gradients, and stand in for their parameters'.
        places = {entry.index: len(entries) + number for number, entry in enumerate(advanced)}
        self.sources = tuple(
            tuple(tuple(places.get(index, index) for index in part) for part in each.indices)
            for each in rounds
        )

    def _following_momenta(self, entries: Sequence[Entry], momenta: dict[int, int]) -> list[Entry]:
        """A rule reads a scheduled momentum from a Parameter, which each update sets first."""
        places = sorted({momenta[entry.index] for entry in entries if entry.index in momenta})
        holders = {n: Parameter(Tensor(np.float32(0)), f"momentum.{n}", False) for n in places}
        # Past Cell's registry, since they are no state.
        self.__dict__.update(momentum_places=tuple(places), momenta=tuple(holders.values()))
        rules: dict[tuple[int, int], Any] = {}
        result = []
        for entry in entries:
            if (place := momenta.get(entry.index)) is not None:
                if (key := (id(entry.rule), place)) not in rules:
                    rules[key] = hyperparameters.with_momentum(entry.rule, holders[place])
                entry = replace(entry, rule=rules[key])
            result.append(entry)
        return result

    def construct(self, grads: Tensors, values: Tensors, factor: Tensor | None = None) -> Tensor:
        if self.native is None:
            count = ops.minimum(self.global_step, _LAST_STEP - 1) + 1
        else:
            results = self.native(
                grads if factor is None else each(ops.partial(scaled, factor), grads), values
            )
            if self.is_one_kernel:
                return results[-1].astype(ms.float32).reshape(())
            grads, count = grads + results[:-1], self.global_step + results[-1]
        step = self.anchor((count - self.first_step).astype(ms.float32).reshape(()))
        zero = (step < 0).astype(ms.float32)  # which the compiler cannot take for a constant
        if self.momenta:
            each(aclnn.assign, self.momenta, pick(values, self.momentum_places))
        values = values + self.no_decay
        for subset in self.subsets:
            zero = ops.depend(
                zero, subset.update(pick(grads, subset.indices), values, step, factor, zero)
            )
        for stage, sources in zip(self.rounds, self.sources):
            zero = stage(each(ops.partial(pick, grads), sources), values, step, factor, zero)
        return ops.depend(zero, aclnn.assign(self.global_step, ops.depend(count, zero)))


def _scheduled_momenta(entries: Sequence[Entry], settings: Settings) -> dict[int, int]:
    cycled = [entry for entry in entries if entry.cycles and settings.momenta[entry.index] >= 0]
    for name in {e.rule_name for e in cycled if not hyperparameters.has_momentum(e.rule)}:
        warnings.warn(
            f"{name} has no `momentum` or `betas` to cycle, so only its rate follows the "
            "schedule; pass cycle_momentum=False to say that this is meant",
            stacklevel=2,
        )
    return {
        e.index: settings.momenta[e.index] for e in cycled if hyperparameters.has_momentum(e.rule)
    }


def _is_native(entry: Entry, state: State, shared: bool) -> bool:
    if entry.rule.backend != "native" or not has_kernel(entry.rule):
        return False
    if entry.dtype != ms.float32 and state.masters[entry.index] is state.weights[entry.index]:
        return False
    if entry.needs_matrices and shared and len(entry.state_layout.ranks) > 1:
        return False
    return all(piece.stored is not None for piece in entry.pieces)


def _is_in_file(entry: Entry, state: State) -> bool:
    """Whether the graph needs a direction from the kernel, which alone can read the file."""
    if not any(isinstance(moment, InFile) for moment in state.moments[entry.index]):
        return False
    if not entry.needs_matrices or not has_kernel(entry.rule):
        raise ValueError(
            f"{entry.name}: on a CPU, offload needs a native kernel, but {entry.rule_name} runs in "
            "the graph here"
        )
    return True


def _describe(entry: Entry, state: State) -> str:
    if is_fused(entry, state):
        return "fused"
    if entry.rule.backend != "native" or not hasattr(entry.rule, "newton_schulz"):
        return "graph"
    return "graph, native iteration" + (" if called" if entry.rule.overrides_transform else "")
