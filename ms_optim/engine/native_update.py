"""The native back end: the plan written as words, and one kernel that carries it out."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn

from ..native import words
from ..native.kernel import Kernel
from ..offload.moments import InFile
from .plan import Entry
from .settings import Settings
from .staged import Staged
from .state import State

_NO_MUON = (
    (words.NONE, 0.0),
    False,
    False,
    -1.0,
    words.iteration("float32", [(1.0, 0.0, 0.0, True)]),
)
_CONSEQUENCE = "; the optimizer's state is now incomplete, so load the last checkpoint"


class NativeUpdate(nn.Cell):
    """`update(gradients, settings)` does one step.

    The kernel takes the plan, the gradients, the settings and the `held` Parameters, in that order.
    For a `staged` parameter it only advances the momentum, and returns the direction.
    """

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
        matrices = [index for index, entry in enumerate(entries) if entry.rule == "muon"]
        sharded = any(entries[index].layout.sharded for index in matrices)
        staged = [
            index
            for index in matrices
            if sharded or any(piece.runs is None for piece in entries[index].pieces)
        ]
        self.staged = None
        if staged:
            self.staged = Staged(staged, params, state, settings, entries, muon, "native")
        self.file, self.failure, status = state.file, None, None
        if state.file is not None:
            status = Parameter(Tensor([0], ms.int32), "offload_status", False)
            self.failure = f"cannot use the scratch file in {state.file.directory!r}{_CONSEQUENCE}"
        writer = _Writer(entries, params, state, settings, staged)
        self.plan = Tensor(writer.plan(status, adam, muon))
        # Past Cell's registry, so that the status is not taken for state and saved.
        self.__dict__.update(status=status, held=ParameterTuple(writer.held))
        outputs = [(tuple(params[index].shape), ms.float32) for index in staged]
        self.kernel = Kernel("mso_step", [*outputs, ((1,), ms.int32)], mutates=True)

    def construct(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Tensor:
        results = self.kernel(self.plan, *grads, *values, *self.held)
        if self.failure is not None:  # noqa: SIM102  (this test is static, and the next is not)
            if results[-1] != 0:
                raise OSError(self.failure)
        if self.staged is not None:
            self.staged(results[:-1], values)
        return results[-1]

    def directly(self, grads: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> Tensor:
        """The same from Python, when nothing is staged."""
        return self.kernel(self.plan, *grads, *values, *self.held)[-1]

    def check_file(self) -> None:
        assert self.file is not None
        assert self.status is not None
        if code := int(self.status.asnumpy()[0]):
            raise self.file.error(code, _CONSEQUENCE)


class _Writer:
    """Writes the words that `csrc/plan.cpp` reads, and collects the Parameters that they name."""

    def __init__(
        self,
        entries: Sequence[Entry],
        params: Sequence[Parameter],
        state: State,
        settings: Settings,
        staged: Sequence[int],
    ) -> None:
        self.entries, self.params, self.state, self.settings = entries, params, state, settings
        self.first_setting = 1 + len(params)
        self.first_held = self.first_setting + settings.count
        self.held: list[Parameter] = []
        # The outputs follow the held tensors, whose number is known only after a first pass.
        self.outputs = dict.fromkeys(staged, words.NONE)

    def plan(self, status: Parameter | None, adam: Any, muon: Any) -> Any:
        self._words(status, adam, muon)
        first_output = self.first_held + len(self.held)
        self.outputs = {index: first_output + n for n, index in enumerate(self.outputs)}
        return words.encode(*self._words(status, adam, muon))

    def _words(self, status: Parameter | None, adam: Any, muon: Any) -> tuple[Any, ...]:
        self.held = []
        place = self.settings.momentum
        cycled = words.NONE if place < 0 else self.first_setting + place
        return (
            self._hold(self.settings.global_step),
            self.settings.first_step,
            self._hold(status),
            words.NONE if self.state.file is None else self.state.file.descriptor,
            adam.words(cycled if muon is None else words.NONE),
            _NO_MUON if muon is None else muon.words(cycled),
            [self._entry(i, entry) for i, entry in enumerate(self.entries) if entry.rule != "none"],
        )

    def _entry(self, index: int, entry: Entry) -> tuple[Any, ...]:
        weight, master = self.params[index], self.state.masters[index]
        prefixes = (
            ("muon_m", "", "") if entry.rule == "muon" else ("adam_m", "adam_v", "adam_max_v")
        )
        staged = index in self.outputs
        return (
            words.RULES.index("momentum" if staged else entry.rule),
            self._hold(weight),
            1 + index,
            (self.first_setting + self.settings.rates[index], 0.0),
            (self.first_setting + self.settings.decays[index], 0.0),
            self._hold(None if master is weight else master),
            *(self._moment(prefix, index) for prefix in prefixes),
            self.outputs.get(index, words.NONE),
            self._hold(None if staged else self.state.neurons.get(index)),
            [] if staged else _matrices(entry),
        )

    def _moment(self, prefix: str, index: int) -> tuple[int, int]:
        moment = self.state.moments[prefix][index] if prefix in self.state.moments else None
        if isinstance(moment, InFile):
            return moment.start, words.NONE
        return words.NONE, self._hold(moment)

    def _hold(self, param: Parameter | None) -> int:
        if param is None:
            return words.NONE
        self.held.append(param)
        return self.first_held + len(self.held) - 1


def _matrices(entry: Entry) -> list[tuple[Any, ...]]:
    matrices, start = [], 0
    lead, width = entry.neurons
    for piece in entry.pieces:
        count, rows, columns = piece.batch
        for number, runs in enumerate(piece.runs or ()):
            first_neuron = start + number * (width if lead > 1 else rows)
            matrices.append((rows, columns, piece.scale, list(runs), first_neuron))
        start += count * rows // lead
    return matrices
