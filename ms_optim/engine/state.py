"""An optimizer's state: Parameters that are named as MindFormers names its own."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor
from mindspore.common.initializer import initializer

from .. import checks
from ..offload import Offload
from ..offload.moments import Moment, pipeline_stage, place_moments
from ..parallel import ShardLayout, on_cpu, shapes_are_global
from . import narrowing
from .plan import Entry
from .rule import Rule, Shape

# For each `state_dtype`, the state's type beside a float32, a bfloat16 and a float16 parameter.
_DTYPES = {
    "float32": (ms.float32, ms.float32, ms.float32),
    "bfloat16": (ms.bfloat16, ms.bfloat16, ms.bfloat16),
    "auto": (ms.float32, ms.bfloat16, ms.float32),
    "parameter": (ms.float32, ms.bfloat16, ms.float16),
}
_MASTER = "master"


@dataclass(frozen=True)
class StateSlot:
    """One tensor of state, and how it is spread over the ranks that keep it."""

    parameter: Parameter
    layout: ShardLayout


@dataclass(frozen=True)
class Storage:
    """How state is kept.

    Attributes:
        dtype: The `state_dtype`, which says what type the rules' slots have.
        renamed: Other names for some slots.
    """

    dtype: str
    master_weights: bool
    offload: Offload | None
    renamed: Mapping[str, str]

    def beside(self, dtype: Any) -> Any:
        """The type of the slots of a parameter of this type."""
        return _DTYPES[self.dtype][(ms.float32, ms.bfloat16, ms.float16).index(dtype)]


def choose_dtype(value: Any) -> str:
    name = str(value).lower() if isinstance(value, ms.Type) else value
    return checks.choice("state_dtype", name, _DTYPES)


class State:
    """Creates all state, as zeros.

    Args:
        listed: Rules whose slots have a Parameter for every entry: a placeholder where it is not
            used, as in MindFormers.

    Attributes:
        moments: Each parameter's state, in the order of its rule's slots; () if it is not here.
        by_slot: For each slot of the `listed` rules, one Parameter per entry.
        masters: Each half-precision parameter's float32 copy, and each other parameter itself.
        rows: The row state, by the parameter's index.
        slots: All state that this rank keeps.
        names: The names of all state, whichever rank keeps it.
        file: The scratch file, if some moment is offloaded to one.
    """

    def __init__(
        self,
        params: Sequence[Parameter],
        entries: Sequence[Entry],
        listed: Sequence[Rule],
        storage: Storage,
    ) -> None:
        _check_names(entries, listed)
        self.weights, self._storage = tuple(params), storage
        self.slots: list[StateSlot] = []
        own = [entry for entry in entries if entry.updated_here]
        wanted = {entry.index: self._wanted(entry) for entry in own}
        _warn_of_float16([moment for moments in wanted.values() for moment in moments])
        self._offload([(entry, moment) for entry in own for moment in wanted[entry.index]])
        self.moments = tuple(
            tuple(self._create(entry, moment) for moment in wanted.get(entry.index, ()))
            for entry in entries
        )
        slots = dict.fromkeys(slot for rule in listed for slot in rule.slots)
        self.by_slot = {
            slot: ParameterTuple(self._or_placeholder(slot, entry) for entry in entries)
            for slot in slots
        }
        self.masters = ParameterTuple(
            self._create(entry, Moment(f"{_MASTER}.{entry.name}", tuple(param.shape)))
            if entry.updated_here and self._has_master(entry)
            else param
            for param, entry in zip(params, entries)
        )
        self.rows = {entry.index: self._rows(entry) for entry in own if entry.row_slot}
        self.names = tuple(name for entry in entries if entry.rule for name in self._names(entry))

    def _names(self, entry: Entry) -> list[str]:
        others = [_MASTER if self._has_master(entry) else None, entry.row_slot]
        moments = [moment.name for moment in self._wanted(entry)]
        return moments + [f"{prefix}.{entry.name}" for prefix in others if prefix]

    def _has_master(self, entry: Entry) -> bool:
        return self._storage.master_weights and entry.dtype != ms.float32

    def _wanted(self, entry: Entry) -> list[Moment]:
        shapes = entry.rule.state_shapes(tuple(self.weights[entry.index].shape))
        renamed, dtype = self._storage.renamed, self._storage.beside(entry.dtype)
        return [
            Moment(f"{renamed.get(slot, slot)}.{entry.name}", tuple(shape), dtype)
            for slot, shape in zip(entry.rule.slots, shapes)
        ]

    def _offload(self, wanted: Sequence[tuple[Entry, Moment]]) -> None:
        offload = self._storage.offload
        self.file: Any = None
        self._in_file: dict[str, Parameter] = {}
        self._on_host: set[str] = set()
        if offload is not None and on_cpu():
            self.file, self._in_file = place_moments([moment for _, moment in wanted], offload)
        elif offload is not None:
            # A parameter whose layout only the compiler knows counts at its whole size.
            parts = [entry.layout.shards if shapes_are_global() else 1 for entry, _ in wanted]
            sizes = [moment.nbytes // n for (_, moment), n in zip(wanted, parts)]
            self._on_host = {wanted[i][1].name for i in offload.choose(sizes, *pipeline_stage())}

    def _create(self, entry: Entry, moment: Moment) -> Parameter:
        param, layout = self.weights[entry.index], entry.state_layout
        state = self._in_file.get(moment.name)
        if state is None:
            state = _zeros(*moment, on_host=moment.name in self._on_host)
        if moment.dtype != self._storage.beside(ms.float32) and moment.dtype != ms.float32:
            narrowing.watch(state)
        if moment.shape != tuple(param.shape):
            layout = replace(layout, local_shape=moment.shape, tp_dim=0)
        elif shapes_are_global():
            # This marks it as a clone, which MindSpore then shards as it does the parameter.
            info = param.param_info
            state.param_info = info.clone()
            state.param_info.obj = state
            info.cloned_obj = [*getattr(info, "cloned_obj", ()), state]
            state.name, state.requires_grad = moment.name, False
        self.slots.append(StateSlot(state, layout))
        return state

    def _or_placeholder(self, slot: str, entry: Entry) -> Parameter:
        if entry.updated_here and slot in entry.rule.slots:
            return self.moments[entry.index][entry.rule.slots.index(slot)]
        return Parameter(Tensor(np.zeros(1, np.float32)), f"{slot}.{entry.name}", False)

    def _rows(self, entry: Entry) -> Parameter:
        layout = row_layout(entry)
        state = _zeros(f"{entry.row_slot}.{entry.name}", layout.local_shape, ms.float32)
        self.slots.append(StateSlot(state, layout))
        return state


def row_layout(entry: Entry) -> ShardLayout:
    """Row state is whole on every rank, so that it does not depend on the owners.

    That of experts is sharded with them, unless MindSpore does the sharding: it cuts only state
    that has its parameter's shape.
    """
    layout, (count, rows) = entry.state_layout, entry.row_shape
    if layout.whole_matrices and not shapes_are_global():
        return replace(layout, local_shape=(count, rows), tp_dim=0)
    shape = count * (layout.shards if layout.whole_matrices else 1), rows
    return ShardLayout(shape, layout.rank, layout.ranks)


def _zeros(name: str, shape: Shape, dtype: Any, on_host: bool = False) -> Parameter:
    # An initializer takes no memory under no_init_parameters().
    zeros = initializer("zeros", shape, dtype) if shape else Tensor(0.0, dtype)
    return Parameter(zeros, name, requires_grad=False, device="CPU" if on_host else None)


def _warn_of_float16(moments: Sequence[Moment]) -> None:
    if narrow := [moment.name for moment in moments if moment.dtype == ms.float16]:
        warnings.warn(
            f"state_dtype 'parameter' keeps state such as {narrow[-1]} in float16, where the "
            "second moment of gradients below about 1e-3 is 0, and updates grow many times too "
            "large; use 'auto' or 'float32'",
            stacklevel=2,
        )


def _check_names(entries: Sequence[Entry], listed: Sequence[Rule]) -> None:
    """Rules may share a slot's name only if they have it from one base, and so mean the same."""
    users: dict[str, Rule] = {}
    rules = {id(entry.rule): (entry.rule, entry.name) for entry in entries if entry.rule}
    for rule, parameter in [*((rule, entries[0].name) for rule in listed), *rules.values()]:
        slots = [*rule.slots, *filter(None, [getattr(rule, "row_slot", None)])]
        for slot in slots:
            other = users.setdefault(slot, rule)
            if slot == _MASTER or slots.count(slot) > 1:
                rival = "the float32 master" if slot == _MASTER else "itself"
            elif not (_bases(rule) & _bases(other)):
                rival = f"the rule {other.name}"
            else:
                continue
            raise ValueError(
                f"{parameter}: the state {slot!r} of the rule {rule.name} collides with that of "
                f"{rival}; give the slot another name"
            )


def _bases(rule: Rule) -> set[type]:
    kinds = type(rule).__mro__
    return {kinds[0], *(kind for kind in kinds if vars(kind).get("slots"))}
