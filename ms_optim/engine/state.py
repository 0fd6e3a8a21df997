"""An optimizer's state: float32 Parameters, named as MindFormers names its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor
from mindspore.common.initializer import initializer

from ..offload import Offload
from ..offload.moments import place_moments
from ..parallel import ShardLayout, shapes_are_global
from .plan import Entry, Shape


@dataclass(frozen=True)
class StateSlot:
    """One tensor of state, and how it is spread over the ranks."""

    parameter: Parameter
    layout: ShardLayout


class State:
    """Creates all state, as zeros.

    Args:
        moments: For each prefix, such as "adam_m", the rules that use it.
        neurons: Whether Muon's parameters also have NorMuon's state.
        renamed: Other names for some prefixes.

    Attributes:
        moments: For each prefix, one entry per parameter; a placeholder where it is not used.
        masters: Each half-precision parameter's float32 copy, and each other parameter itself.
        neurons: NorMuon's state, by the parameter's index.
        slots: All state that is in use.
        file: The scratch file, if some moment is offloaded.
    """

    def __init__(
        self,
        params: Sequence[Parameter],
        entries: Sequence[Entry],
        moments: Mapping[str, tuple[str, ...]],
        neurons: bool,
        offload: Offload | None,
        renamed: Mapping[str, str],
    ) -> None:
        self.slots: list[StateSlot] = []
        wanted = [
            (f"{renamed.get(prefix, prefix)}.{param.name}", tuple(param.shape))
            for param, entry in zip(params, entries)
            for prefix, rules in moments.items()
            if entry.rule in rules
        ]
        self.file, self._in_file = place_moments(wanted, offload) if offload else (None, {})
        self.moments = {
            prefix: ParameterTuple(
                self._like(renamed.get(prefix, prefix), param, entry)
                if entry.rule in rules
                else Parameter(Tensor([0.0], ms.float32), f"{prefix}.{param.name}", False)
                for param, entry in zip(params, entries)
            )
            for prefix, rules in moments.items()
        }
        self.masters = ParameterTuple(
            param
            if param.dtype == ms.float32 or entry.rule == "none"
            else self._like("master", param, entry)
            for param, entry in zip(params, entries)
        )
        self.neurons = {
            index: self._neurons(entry)
            for index, entry in enumerate(entries)
            if neurons and entry.rule == "muon"
        }

    def _like(self, prefix: str, param: Parameter, entry: Entry) -> Parameter:
        name = f"{prefix}.{param.name}"
        state = self._in_file[name] if name in self._in_file else _zeros(name, param.shape)
        if shapes_are_global():
            # This marks it as a clone, which MindSpore then shards as it does the parameter.
            info = param.param_info
            state.param_info = info.clone()
            state.param_info.obj = state
            info.cloned_obj = [*getattr(info, "cloned_obj", ()), state]
            state.name, state.requires_grad = name, False
        self.slots.append(StateSlot(state, entry.layout))
        return state

    def _neurons(self, entry: Entry) -> Parameter:
        state = _zeros(f"neuron_v.{entry.name}", entry.neurons)
        layout = entry.layout if entry.layout.whole_matrices else ShardLayout.whole(())
        self.slots.append(StateSlot(state, replace(layout, local_shape=entry.neurons)))
        return state


def _zeros(name: str, shape: Shape) -> Parameter:
    # An initializer takes no memory under no_init_parameters().
    zeros = initializer("zeros", shape, ms.float32) if shape else Tensor(0.0, ms.float32)
    return Parameter(zeros, name, requires_grad=False)
