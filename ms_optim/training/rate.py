"""Driving an optimizer that was built with a constant rate from a schedule."""

import warnings
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops


class Rate(nn.Cell):
    """Before each update, sets the optimizer's rate from the schedule, if any, and records it."""

    def __init__(self, optimizer: nn.Optimizer, schedule: Any, by_epoch: bool) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.schedule = optimizer, schedule
        self.scheduled = schedule is not None
        self.advances = self.scheduled and not by_epoch
        self.position = Parameter(Tensor(0, ms.int32), "train_step.position", False)
        self.latest = Parameter(Tensor(0, ms.float32), "train_step.learning_rate", False)
        if self.scheduled:
            self._attach()

    def _attach(self) -> None:
        if not isinstance(self.schedule, nn.Cell):
            raise TypeError(f"schedule must be a LearningRateSchedule, but got {self.schedule!r}")
        if self.optimizer.dynamic_lr:
            raise ValueError(
                "the optimizer already has a rate schedule; build it with a constant "
                "learning_rate, or give no second schedule"
            )
        rates = constant_rates(self.optimizer)
        lead = next((rate for rate in rates if rate.name == "learning_rate"), rates[0])
        if len(rates) > 1 and float(lead) == 0:
            raise ValueError("groups keep their ratio to the optimizer's rate, so it cannot be 0")
        self.rates = ParameterTuple(rates)
        self.ratios = tuple(1.0 if rate is lead else float(rate) / float(lead) for rate in rates)
        momentum = getattr(self.schedule, "momentum_schedule", None)
        if momentum is not None and hasattr(self.optimizer, "cycle_momentum"):
            self.optimizer.cycle_momentum(_At(momentum, self.position))
        elif momentum is not None:
            warn_of_fixed_momentum(self.optimizer)

    def construct(self) -> Tensor:
        if self.scheduled:
            rate = self.schedule(self.position).astype(ms.float32).reshape(())
            for target, ratio in zip(self.rates, self.ratios):
                ops.assign(target, rate * ratio)
            return ops.assign(self.latest, rate * self.ratios[0])
        rate = self.optimizer.get_lr()
        return ops.assign(self.latest, rate[0] if self.optimizer.is_group_lr else rate)

    def advance(self) -> None:
        """Graph code: count an update that was carried out."""
        if self.advances:
            ops.assign(self.position, self.position + 1)


class _At(nn.Cell):
    """A schedule read at the step's position, whatever the optimizer's own count is."""

    def __init__(self, schedule: nn.Cell, position: Parameter) -> None:
        super().__init__(auto_prefix=False)
        self.schedule, self.position = schedule, position

    def construct(self, _: Tensor) -> Tensor:
        return self.schedule(self.position)


def constant_rates(optimizer: nn.Optimizer) -> list[Parameter]:
    """The Parameters that hold the optimizer's rates; none if it follows a schedule of its own."""
    if optimizer.dynamic_lr:
        return []
    rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
    return list({id(rate): rate for rate in rates}.values())


def warn_of_fixed_momentum(optimizer: nn.Optimizer) -> None:
    warnings.warn(
        f"{type(optimizer).__name__} cannot cycle its momentum, so only its rate follows the "
        "schedule; pass cycle_momentum=False to say that this is meant",
        stacklevel=2,
    )
