"""Lowering the rates when a metric stops improving."""

import math
from typing import Any

from mindspore import nn

from ... import checks
from ...engine.rates import rates_of
from ..hook import Hook


class ReduceLROnPlateau(Hook):
    """Multiplies every rate by `factor` after more than `patience` evaluations without progress.

    It follows PyTorch's class of this name. Give it to a `Trainer` as a hook or as `lr_scheduler`,
    or call `step` from a loop of your own. It works on top of any schedule.

    Args:
        mode: Whether the "min" or the "max" of the metric is best.
        threshold: The least change that is progress: a share of the best value if `threshold_mode`
            is "rel", and an amount if it is "abs".
        cooldown: Evaluations after a reduction that do not count towards the next.
        min_lr: No group's rate is lowered below it.
        metric: The key of `trainer.metrics` to follow.
    """

    PRIORITY = 65

    def __init__(
        self,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        metric: str = "loss",
    ) -> None:
        self.sign = 1 if checks.choice("mode", mode, ("min", "max")) == "min" else -1
        self.factor = checks.fraction("factor", checks.number("factor", factor, positive=True))
        self.patience = checks.integer("patience", patience, minimum=0)
        self.threshold = checks.number("threshold", threshold)
        self.relative = checks.choice("threshold_mode", threshold_mode, ("rel", "abs")) == "rel"
        self.cooldown = checks.integer("cooldown", cooldown, minimum=0)
        self.min_lr, self.metric = checks.number("min_lr", min_lr), metric
        self.best: float | None = None
        self.since_best = self.cooling = 0

    def step(self, optimizer: nn.Optimizer, value: float) -> None:
        """Take one evaluation's result, which must be the same on every rank."""
        if self._is_progress(value := float(value)):
            self.best, self.since_best = value, 0
        else:
            self.since_best += 1
        if self.cooling:
            self.cooling, self.since_best = self.cooling - 1, 0
        if self.since_best > self.patience:
            rates_of(optimizer).scale(self.factor, minimum=self.min_lr)
            self.cooling, self.since_best = self.cooldown, 0

    def before_run(self, trainer: Any) -> None:
        trainer.require_eval_dataset()

    def after_val(self, trainer: Any) -> None:
        metric = checks.choice("metric", self.metric, trainer.metrics)
        self.step(trainer.optimizer, trainer.metrics[metric])

    def state_dict(self) -> Any:
        return [self.best, self.since_best, self.cooling, self.metric, self.sign]

    def load_state_dict(self, state: Any) -> None:
        same = list(state[3:]) in ([], [self.metric, self.sign])  # older states do not say
        self.best, self.since_best, self.cooling = state[:3] if same else (None, 0, 0)

    def _is_progress(self, value: float) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        margin = self.threshold * (abs(self.best) if self.relative else 1)
        return self.sign * (self.best - value) > margin
