"""Where a number that may change between updates comes from: a constant, a list or a schedule."""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from .. import aclnn

# Where schedules keep their top rate: ours, then MindSpore's and MindFormers'.
_PEAKS = ("peak", "max_lr", "lr", "learning_rate")


class Source(nn.Cell):
    """`source(update index)` gives a float32 scalar."""

    def __init__(self, value: Tensor | Parameter | nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.value, self.scheduled = value, isinstance(value, nn.Cell)

    def construct(self, index: Tensor) -> Tensor:
        if not self.scheduled:
            return self.value
        value = self.value(index)
        if not isinstance(value, Tensor):
            return Tensor(value, ms.float32)
        return value.astype(ms.float32).reshape(())

    def at(self, index: Tensor) -> float:
        """The value from Python, starting a graph only for a schedule."""
        return float((self(index) if self.scheduled else self.value).asnumpy())

    def describe(self) -> str:
        return type(self.value).__name__ if self.scheduled else f"{float(self.value.asnumpy()):.6g}"


class ListedRates(LearningRateSchedule):
    """One rate for each update, and after that the last. The stock one fails inside its Gather."""

    def __init__(self, rates: Sequence[float], name: str) -> None:
        super().__init__()
        self.learning_rate = Parameter(Tensor(rates, ms.float32), name)
        self.peak = max(rates)

    def construct(self, global_step: Tensor) -> Tensor:
        index = ops.clip_by_value(global_step, 0, self.learning_rate.shape[0] - 1)
        return aclnn.take(self.learning_rate, index)


class UpdateIndex(nn.Cell):
    """The index, from 0, at which an optimizer reads its schedules for its next update."""

    def __init__(self, global_step: Parameter, first_step: int = 0, lag: int = 0) -> None:
        super().__init__(auto_prefix=False)
        self.global_step, self.first_step, self.lag = global_step, first_step, lag

    def construct(self) -> Tensor:
        if self.first_step:
            return ops.maximum(self.global_step - self.first_step - self.lag, 0)
        return self.global_step


def declared_peak(schedule: nn.Cell) -> float | None:
    """A schedule's top rate, if it has an attribute that tells."""
    values = (getattr(schedule, name, None) for name in _PEAKS)
    return next((float(value) for value in values if isinstance(value, int | float)), None)


def peak_of(schedule: nn.Cell) -> float | None:
    """A schedule's top rate: the declared one, or else its first, unless it warms up."""
    if (peak := declared_peak(schedule)) is not None:
        return peak
    source = Source(schedule)
    first, second, third = (source.at(Tensor(index, ms.int32)) for index in range(3))
    return first if first >= max(second, third) else None
