"""The parameters that one rule updates in stock operators, and their float32 masters."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from .settings import Settings
from .state import State


class Subset(nn.Cell):
    """Holds what belongs to the parameters at `indices`, in tuples to map over."""

    def __init__(
        self, indices: Sequence[int], params: Sequence[Parameter], state: State, settings: Settings
    ) -> None:
        super().__init__(auto_prefix=False)
        self.indices = tuple(indices)
        self.weights, self.masters = self.among(params), self.among(state.masters)
        self.rates = tuple(settings.rates[index] for index in indices)
        self.decays = tuple(settings.decays[index] for index in indices)
        self.momentum = settings.momentum

    def among(self, params: Any) -> ParameterTuple:
        return ParameterTuple(params[index] for index in self.indices)


def read(weight: Parameter, master: Parameter) -> Tensor:
    """The float32 weight. Where the master no longer rounds to it, someone has set the weight."""
    if weight.dtype == ms.float32:
        return weight
    seen, rounded = weight.astype(ms.float32), master.astype(weight.dtype)
    # MindSpore drops a cast to float16 and back, and on CPU cannot compare bfloat16.
    same = rounded == weight if weight.dtype == ms.float16 else rounded.astype(ms.float32) == seen
    return ops.select(same, master, seen)


def write(weight: Parameter, master: Parameter, value: Tensor) -> Tensor:
    if weight.dtype == ms.float32:
        return ops.assign(weight, value)
    if weight.dtype == ms.bfloat16:
        weight.copy_(value.astype(ms.bfloat16))  # CPU has no Assign for bfloat16
    else:
        ops.assign(weight, value.astype(ms.float16))
    # Last, because MindSpore can lose a side effect that comes after the returned value's.
    return ops.assign(master, value)
