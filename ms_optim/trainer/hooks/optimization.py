"""Hooks that set the `TrainStep` up and drive it."""

import math
from collections.abc import Mapping
from typing import Any

from ... import checks
from ..hook import Hook


class OptimizerHook(Hook):
    """Updates in `after_train_iter`.

    Args:
        cumulative_iters: The iterations whose mean gradient makes one update.
        grad_clip: A dict with `max_norm`, and optionally `norm_type`.
        loss_keys: The outputs whose sum is the loss: by default "loss", or a tuple's first.
    """

    PRIORITY = 40

    def __init__(
        self, cumulative_iters: int = 1, grad_clip: Any = None, loss_keys: Any = "loss"
    ) -> None:
        self.cumulative_iters = checks.integer("cumulative_iters", cumulative_iters)
        self.grad_clip, self.loss_keys = grad_clip, loss_keys
        self._clip = {} if grad_clip is None else _clip_options(grad_clip)

    def step_options(self, trainer: Any) -> dict[str, Any]:
        keys = None if self.loss_keys == "loss" else self.loss_keys
        return {"accumulation_steps": self.cumulative_iters, "loss_keys": keys, **self._clip}

    def after_train_iter(self, trainer: Any) -> None:
        trainer.step.apply()


def _clip_options(clip: Any) -> dict[str, float]:
    if not isinstance(clip, Mapping) or set(clip) - {"norm_type"} != {"max_norm"}:
        raise ValueError(f"grad_clip must be a dict of max_norm and norm_type, but got {clip!r}")
    order = clip.get("norm_type", 2)
    return {
        "clip_norm": checks.number("grad_clip: max_norm", clip["max_norm"], positive=True),
        "norm_type": math.inf if order == "inf" else order,
    }


class MixedPrecisionHook(Hook):
    """Computes in float16 inside an iteration. `loss_scale` is a `TrainStep`'s."""

    PRIORITY = 40

    def __init__(self, loss_scale: Any = "dynamic") -> None:
        self.loss_scale = loss_scale

    def step_options(self, trainer: Any) -> dict[str, Any]:
        return {"amp": "float16", "loss_scale": self.loss_scale}


class LrSchedulerHook(Hook):
    """Moves the trainer's `lr_scheduler` on once an epoch, or else once an update."""

    PRIORITY = 70

    def __init__(self, by_epoch: bool = True) -> None:
        self.by_epoch = checks.flag("by_epoch", by_epoch)

    def step_options(self, trainer: Any) -> dict[str, Any]:
        if trainer.lr_scheduler is None:
            raise ValueError("LrSchedulerHook needs the trainer's lr_scheduler, which is None")
        by = "epoch" if self.by_epoch else "update"
        return {"schedule": trainer.lr_scheduler, "schedule_by": by}

    def before_train_epoch(self, trainer: Any) -> None:
        trainer.step.set_epoch(trainer.epoch)
