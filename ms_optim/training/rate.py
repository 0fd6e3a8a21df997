"""The step's part in rates: driving constants from a separate schedule, and recording them."""

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn

from .._mindspore import aclnn
from ..engine.adapter import Adapter
from ..engine.hyperparameters.table import Source


class Rate(nn.Cell):
    """`rate()` comes before each update, and then `rate.advance()` or `rate.skip()`.

    Attributes:
        position: Where the separate schedule is read: the updates carried out, or the epoch.
    """

    def __init__(self, optimizer: Adapter, schedule: Any, by_epoch: bool) -> None:
        super().__init__(auto_prefix=False)
        if schedule is not None and not isinstance(schedule, nn.Cell):
            raise TypeError(f"schedule must be a LearningRateSchedule, but got {schedule!r}")
        self.position = Parameter(Tensor(0, ms.int32), "train_step.position", False)
        self.scheduled, self.stock = schedule is not None, optimizer.is_stock
        self.advances = self.scheduled and not by_epoch
        rates = optimizer.rates
        self.ratios = tuple(rates.follow(schedule, self.position))
        self.schedule = Source(schedule) if self.scheduled else None
        self.table = rates.table
        self.table.start_recording()
        if (momentum := getattr(schedule, "momentum_schedule", None)) is not None:
            optimizer.cycle_momentum(_At(momentum, self.position))

    def construct(self) -> None:
        if self.schedule is not None:
            rate = self.schedule(self.position)
            for source, ratio in zip(self.table.sources, self.ratios):
                aclnn.assign(source.value, rate * ratio)
        # Ours evaluate the table in their update. A stock optimizer reads only the constants.
        if self.stock:
            rates = self.table()
            if self.scheduled:
                for source, rate in zip(self.table.sources, rates):
                    aclnn.assign(source.value, rate)

    def advance(self) -> None:
        """Graph code: count an update that was carried out."""
        if self.advances:
            aclnn.assign(self.position, self.position + 1)

    def skip(self) -> None:
        """Graph code: record the rates that a skipped update would have had."""
        if not self.stock:
            self.table()


class _At(nn.Cell):
    """A schedule read at the step's position, whatever the optimizer's own count is."""

    def __init__(self, schedule: nn.Cell, position: Parameter) -> None:
        super().__init__(auto_prefix=False)
        self.schedule, self.position = schedule, position

    def construct(self, _: Tensor) -> Tensor:
        return self.schedule(self.position)
