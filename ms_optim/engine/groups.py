"""Parameter groups, and each parameter's rate and decay."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn

from .._mindspore.optimizer import UndealtOptimizer
from ..model.routing import MAX_LOGITS
from ..tuples import pick
from . import arguments
from .rates import Rates
from .settings import Settings
from .sources import ListedRates, UpdateIndex


class GroupedOptimizer(UndealtOptimizer):
    """The part of an optimizer that knows its groups and rates, but not its rules.

    Args:
        rule_keys: The keys of a group that choose or change a rule, such as "use_muon".

    Attributes:
        rates: Reads and sets each group's rate; see `Rates`.
        rule_options: For each parameter, its group's values for the `rule_keys`.
    """

    # What MindFormers' fused AdamW does otherwise: `global_step` before the first update, and by
    # how many updates schedules trail.
    first_step = schedule_lag = 0

    def __init__(
        self, params: Any, learning_rate: Any, weight_decay: Any, rule_keys: Collection[str]
    ) -> None:
        params, groups = arguments.parameters(params, rule_keys)
        learning_rate = arguments.rate("learning_rate", learning_rate, "learning_rate")
        super().__init__(learning_rate, params, arguments.decay("weight_decay", weight_decay))
        self._groups = tuple(groups[id(param)] for param in self.parameters)
        self._default_rate = learning_rate if isinstance(learning_rate, float) else None
        self.rule_options = tuple(group.rule_options for group in self._groups)
        self._warned_of_frozen = False
        if self.first_step:
            self.global_step.set_data(Tensor([self.first_step], ms.int32))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("lr", "learning_rate", "weight_decay", "rates") and "rates" in vars(self):
            # A Cell writes a Tensor into the Parameter of that name, which does take effect.
            writes = isinstance(getattr(self, name, None), Parameter) and type(value) is Tensor
            if not writes:
                advice = f"use optimizer.rates[{next(iter(self.rates))!r}] = ..., or rates.scale()"
                raise AttributeError(
                    f"setting optimizer.{name} would change nothing; "
                    + ("build it with a decay schedule" if name == "weight_decay" else advice)
                )
        super().__setattr__(name, value)

    def get_lr(self) -> Any:
        """The next update's rate; each parameter's, if some group has an `lr`."""
        rates = self.settings.table.evaluate()
        if self.is_group_lr:
            return pick(rates, self.settings.rates)
        return rates[self.settings.rates[0]]

    def get_lr_parameter(self, param: Any) -> Any:
        """As for a stock optimizer: the Parameter of a constant or of a list, or the schedule."""
        if isinstance(param, list):
            return [self.get_lr_parameter(each) for each in param]
        found = super().get_lr_parameter(param)
        return found.learning_rate if isinstance(found, ListedRates) else found

    def cycle_momentum(self, schedule: nn.Cell) -> None:
        """Take β₁, or Muon's momentum, from `schedule(update index)`. `OneCycle` asks for this."""
        self.settings = Settings(self, self.rates, [schedule] * len(self.parameters))
        self._settings_changed()

    def _warn_of_frozen_weights(self) -> None:
        """For a call from Python. A `TrainStep`, which records the rates, keeps them still."""
        if self._warned_of_frozen or self.rates.table.records:
            return
        for param in self.parameters:
            if not param.requires_grad and MAX_LOGITS not in param.name:
                self._warned_of_frozen = True
                warnings.warn(
                    f"{param.name} has requires_grad=False, but the optimizer holds it and updates "
                    "it; build the optimizer without it, or use a TrainStep",
                    stacklevel=3,
                )
                return

    def _make_settings(self, lr_scales: Sequence[float]) -> None:
        """Set `rates` and `settings`, given a further factor for each parameter's rate."""
        index = UpdateIndex(self.global_step, self.first_step, self.schedule_lag)
        self.rates = Rates(self, index, self._groups, lr_scales, self._default_rate)
        momenta = [getattr(each, "momentum_schedule", None) for each in self.rates.schedules()]
        self.settings = Settings(self, self.rates, momenta)

    def _settings_changed(self) -> None:
        """Called when `settings` has been replaced by one with other places."""
