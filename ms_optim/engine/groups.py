"""Parameter groups, and each parameter's rate and decay."""

from collections.abc import Collection, Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from . import arguments
from .rates import ListedRates, Settings


class GroupedOptimizer(nn.Optimizer):
    """The part of an optimizer that knows its groups and rates, but not its rules.

    Args:
        rule_keys: The keys of a group that choose or change a rule, such as "use_muon".

    Attributes:
        rule_options: For each parameter, its group's values for the `rule_keys`.
    """

    # What MindFormers' fused AdamW does otherwise: `global_step` before the first update, and by
    # how many updates schedules trail.
    first_step = schedule_lag = 0

    def __init__(
        self, params: Any, learning_rate: Any, weight_decay: Any, rule_keys: Collection[str]
    ) -> None:
        params, options = arguments.parameters(params, rule_keys)
        learning_rate = arguments.rate("learning_rate", learning_rate)
        super().__init__(learning_rate, params, arguments.decay("weight_decay", weight_decay))
        self.rule_options = tuple(options.get(id(param), {}) for param in self.parameters)
        if self.first_step:
            self.global_step.set_data(Tensor([self.first_step], ms.int32))

    def _build_single_lr(self, learning_rate: Any, name: str) -> Any:
        if isinstance(learning_rate, Tensor) and learning_rate.ndim == 1:
            return ListedRates(learning_rate, name)
        return super()._build_single_lr(learning_rate, name)

    def _use_parallel_optimizer(self) -> None:
        # The stock scheme deals whole parameters out to ranks. Ours are sharded by their model.
        self.use_parallel, self.optim_filter = False, (True,) * self.param_length

    def _make_settings(self, lr_scales: Sequence[float]) -> None:
        """Set `settings`, given a further factor for each parameter's rate."""
        self.settings = Settings(self)
        for schedule in self.settings.rate_schedules():
            if getattr(schedule, "momentum_schedule", None) is not None:
                self.settings.follow_momentum(schedule.momentum_schedule)
                break

    def _settings_changed(self) -> None:
        """Called when the places in `settings` have changed."""

    def cycle_momentum(self, schedule: nn.Cell) -> None:
        """Take β₁, or Muon's momentum, from `schedule(update index)`. `OneCycle` asks for this."""
        self.settings.follow_momentum(schedule)
        self._settings_changed()
