"""What all our optimizers share: groups, schedules, state, and the way to a back end."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, ops

from ..model.routing import MAX_LOGITS
from ..native.kernel import choose_backend
from ..offload import Offload
from ..parallel import ShardLayout
from ..tables import table
from ..tensors import overwrite
from ..tuples import each
from . import arguments
from .graph_update import GraphUpdate
from .groups import GroupedOptimizer
from .native_update import NativeUpdate
from .plan import Entry
from .state import State, StateSlot

_check_in_graph = ops.constexpr(arguments.gradients, reuse_result=False, check=False)


class PlannedOptimizer(GroupedOptimizer):
    """A subclass checks its own options, and then calls `_build` with its plan and rules.

    Attributes:
        backend: "native" or "graph".
        entries: The plan, one record per parameter.
        layouts: Each parameter's `ShardLayout`.
        masters: Each half-precision parameter's float32 copy, and each other parameter itself.
    """

    _takes_use_muon = False
    _prefixes: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, params: Any, learning_rate: Any, weight_decay: Any, backend: str, offload: Any
    ) -> None:
        keys = ("use_muon",) if self._takes_use_muon else ()
        super().__init__(params, learning_rate, weight_decay, keys)
        self._marked = {
            id(p): o["use_muon"] for p, o in zip(self.parameters, self.rule_options) if o
        }
        self.backend = choose_backend(backend)
        if offload is not None and not isinstance(offload, Offload):
            raise TypeError(f"offload must be an Offload, such as Offload('all'), not {offload!r}")
        if offload is not None and self.backend != "native":
            raise ValueError(
                "offload (or swap) needs the native back end on CPU, but this optimizer runs on "
                f"the graph back end on {ms.get_context('device_target')}"
            )
        self.offload = offload
        self._names = tuple(param.name for param in self._parameters)
        self._shapes = tuple(tuple(param.shape) for param in self._parameters)
        self._initialised = False

    def _elementwise(self, rule: str) -> tuple[Entry, ...]:
        """The plan of an optimizer that has one rule."""
        return tuple(
            Entry(name, "none", "a statistic", ShardLayout.whole(shape))
            if MAX_LOGITS in name
            else Entry(name, rule, "", ShardLayout.whole(shape))
            for name, shape in zip(self._names, self._shapes)
        )

    def _build(
        self, entries: tuple[Entry, ...], adam: Any, muon: Any = None
    ) -> Mapping[str, ParameterTuple]:
        """Create the state and the update, and return the moments by their prefix."""
        self.entries, self.layouts = entries, tuple(entry.layout for entry in entries)
        self._rules = {"adam": adam, "muon": muon}
        moments = {**({"muon_m": ("muon",)} if muon is not None else {}), **adam.moments}
        neurons = muon is not None and muon.neuron_beta is not None
        self._state = State(
            self._parameters, entries, moments, neurons, self.offload, self._prefixes
        )
        self.masters = self._state.masters
        self.neuron_v = ParameterTuple(self._state.neurons.values())
        self._make_settings([1.0] * len(entries))
        self._settings_changed()
        return self._state.moments

    def _settings_changed(self) -> None:
        if self._rules["muon"] is None and self.settings.momentum >= 0:
            self._rules["adam"].beta2 = 0.99  # as DeepSpeed does
        kind = NativeUpdate if self.backend == "native" else GraphUpdate
        plan = self.entries, self._parameters, self._state, self.settings
        self.update = kind(*plan, **self._rules)

    def construct(self, *gradients: Any) -> Tensor:
        """Update the parameters, from their gradients as one tuple or as separate arguments."""
        grads = _unpack(gradients)
        _check_in_graph(self._names, self._shapes, each(_describe, grads))
        return self.finish(self.update(grads, self.settings()))

    def finish(self, done: Tensor) -> Tensor:
        """Graph code: whatever follows the update."""
        return done

    def __call__(self, *args: Any, gradients: Any = None) -> Tensor:
        grads = _unpack(args if gradients is None else (gradients,))
        arguments.gradients(self._names, self._shapes, [_describe(grad) for grad in grads])
        if not self._initialised:
            self.init_parameters_data()
            self._initialised = True
        if type(self).construct is not PlannedOptimizer.construct:
            done = super().__call__(grads)
        elif self._needs_no_graph():
            done = self.update.directly(grads, self.settings.directly())
        else:
            done = super().__call__(*grads)  # one long tuple would cost more than linear time
        self.check_offload()
        return done

    def _needs_no_graph(self) -> bool:
        """Whether the whole step is one kernel, for which starting a graph is only overhead."""
        return self.backend == "native" and self.update.staged is None

    def check_offload(self) -> None:
        """Raise OSError if reading or writing the offloaded state has failed."""
        if self._state.file is not None:
            self.update.check_file()

    def state_slots(self) -> Sequence[StateSlot]:
        """The moments, masters and NorMuon state that are in use."""
        return tuple(self._state.slots)

    def state_was_replaced(self) -> None:
        """Say that all state has been loaded anew, so that steps may go on after a file failed."""
        if self._state.file is not None:
            overwrite(self.update.status, Tensor([0], ms.int32))

    def summary(self) -> str:
        """A table of what each parameter gets, and why."""
        own = type(self).__name__
        titles = {"muon": "Muon", "none": "no update"}
        if self._rules["muon"] is not None:
            own = "AdamW"
        rows = [
            (
                entry.name,
                _shape(entry.layout.whole_shape),
                titles.get(entry.rule, own),
                ", ".join(_shape(piece.shape) for piece in entry.pieces),
                f"TP {entry.layout.tp}, OP {entry.layout.op}" if entry.layout.sharded else "",
                entry.reason,
            )
            for entry in self.entries
        ]
        return table(("parameter", "shape", "rule", "pieces", "shards", "why"), rows)


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _unpack(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(gradients) == 1 and isinstance(gradients[0], (tuple, list)):
        return tuple(gradients[0])
    return gradients


def _describe(gradient: Any) -> Any:
    return (gradient.shape, gradient.dtype) if isinstance(gradient, (Tensor, Parameter)) else None
