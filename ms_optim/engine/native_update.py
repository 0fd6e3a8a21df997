"""The native back end: one kernel that updates every parameter whose exact rule it has."""

from collections.abc import Mapping, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn

from ..native import plan
from ..native.kernel import Kernel
from ..native.words import NONE
from ..offload.moments import InFile
from .hyperparameters import with_momentum
from .plan import Entry
from .settings import Settings
from .state import State

_CONSEQUENCE = "; the optimizer's state is now incomplete, so load the last checkpoint"


class NativeUpdate(nn.Cell):
    """`update(gradients, settings)` does one step, and advances `global_step`.

    The kernel takes the plan, all gradients, the settings and the `held` Parameters, in that order.

    Args:
        whole: The entries that it updates.
        advanced: Those whose offloaded momentum it only advances. It returns their directions.
        momenta: The place in the settings of each scheduled momentum, by the parameter's index.
    """

    def __init__(
        self,
        whole: Sequence[Entry],
        advanced: Sequence[Entry],
        state: State,
        settings: Settings,
        momenta: Mapping[int, int],
    ) -> None:
        super().__init__(auto_prefix=False)
        self.file, self.failure, status = state.file, None, None
        if state.file is not None:
            status = Parameter(Tensor([0], ms.int32), "offload_status", False)
            self.failure = f"cannot use the scratch file in {state.file.directory!r}{_CONSEQUENCE}"
        writer = _Writer(state, settings, momenta)
        self.plan = Tensor(plan.encode(writer.fields(whole, advanced, status)))
        # Past Cell's registry, so that the status is not taken for state and saved.
        self.__dict__.update(status=status, held=ParameterTuple(writer.held))
        outputs = [(entry.layout.local_shape, ms.float32) for entry in advanced]
        self.kernel = Kernel("mso_step", [*outputs, ((1,), ms.int32)], mutates=True)

    def construct(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Any:
        results = self.kernel(self.plan, *grads, *values, *self.held)
        if self.failure is not None:  # noqa: SIM102  (this test is static, and the next is not)
            if results[-1] != 0:
                raise OSError(self.failure)
        return results

    def directly(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Tensor:
        """The same from Python, when the kernel is the whole step."""
        return self.kernel(self.plan, *grads, *values, *self.held)[-1]

    def check_file(self) -> None:
        if self.status is not None and (code := int(self.status.asnumpy()[0])):
            raise self.file.error(code, _CONSEQUENCE)


class _Writer:
    """Writes the fields that `csrc/plan.cpp` reads, and collects the Parameters that they name."""

    def __init__(self, state: State, settings: Settings, momenta: Mapping[int, int]) -> None:
        self.state, self.settings, self.momenta = state, settings, momenta
        self.first_setting = 1 + len(state.weights)
        self.first_held = self.first_setting + settings.count
        self.held: list[Parameter] = []
        self.rules: dict[tuple[int, int], tuple[int, plan.Fields]] = {}

    def fields(self, whole: Sequence[Entry], advanced: Sequence[Entry], status: Any) -> plan.Fields:
        counters = self._hold(self.settings.global_step), self._hold(status)
        updates = [self._entry(entry, True) for entry in whole]
        directions = [self._entry(entry, False) for entry in advanced]
        for number, fields in enumerate(directions):  # the outputs follow the held tensors
            fields["direction"] = self.first_held + len(self.held) + number
        return {
            "step": counters[0],
            "first_step": self.settings.first_step,
            "status": counters[1],
            "descriptor": NONE if self.state.file is None else self.state.file.descriptor,
            "rules": [fields for _, fields in self.rules.values()],
            "entries": updates + directions,
        }

    def _entry(self, entry: Entry, whole: bool) -> plan.Fields:
        index = entry.index
        weight, master = self.state.weights[index], self.state.masters[index]
        decay = self.first_setting + self.settings.decays[index] if entry.decays else NONE
        return {
            "rule": self._rule(entry),
            "weight": self._hold(weight),
            "gradient": 1 + index,
            "rate": (self.first_setting + self.settings.rates[index], 0.0),
            "decay": (decay, 0.0),
            "missed": 0,
            "master": self._hold(None if master is weight else master),
            "moments": [self._moment(moment) for moment in self.state.moments[index]],
            "direction": NONE,
            "neurons": self._hold(self.state.rows.get(index) if whole else None),
            "matrices": _matrices(entry) if whole and entry.needs_matrices else [],
        }

    def _rule(self, entry: Entry) -> int:
        rule, place = entry.rule, self.momenta.get(entry.index)
        key = id(rule), NONE if place is None else self.first_setting + place
        if key not in self.rules:
            rule = rule if place is None else with_momentum(rule, 0.0)
            self.rules[key] = len(self.rules), plan.rule_fields(rule, key[1])
        return self.rules[key][0]

    def _moment(self, moment: Parameter) -> Any:
        if isinstance(moment, InFile):
            return NONE, {"offset": moment.offset, "dtype": str(moment.dtype).lower()}
        return self._hold(moment)

    def _hold(self, param: Parameter | None) -> int:
        if param is None:
            return NONE
        self.held.append(param)
        return self.first_held + len(self.held) - 1


def _matrices(entry: Entry) -> list[tuple[Any, ...]]:
    matrices, start = [], 0
    lead, width = entry.row_shape
    for piece in entry.pieces:
        count, rows, _ = piece.batch
        for number, stored in enumerate(piece.stored or ()):
            first_row = start + number * (width if lead > 1 else rows)
            matrices.append((*stored[:2], piece.scale, list(stored.runs), first_row))
        start += count * rows // lead
    return matrices
