"""Hooks that set the `TrainStep` up and drive it."""

import math
import warnings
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
        weight_key: The output, such as a count of tokens, that weights iterations and ranks.
    """

    PRIORITY = 40

    def __init__(
        self,
        cumulative_iters: int = 1,
        grad_clip: Any = None,
        loss_keys: Any = "loss",
        weight_key: str | int | None = None,
    ) -> None:
        self.cumulative_iters = checks.integer("cumulative_iters", cumulative_iters)
        self.grad_clip, self.loss_keys, self.weight_key = grad_clip, loss_keys, weight_key
        self._clip = {} if grad_clip is None else _clip_options(grad_clip)

    def step_options(self, trainer: Any) -> dict[str, Any]:
        keys = None if self.loss_keys == "loss" else self.loss_keys
        return {
            "accumulation_steps": self.cumulative_iters,
            "loss_keys": keys,
            "weight_key": self.weight_key,
            **self._clip,
        }

    def after_train_iter(self, trainer: Any) -> None:
        trainer.step.apply()

    def after_run(self, trainer: Any) -> None:
        step = trainer.step
        if step.global_steps > step.skipped_steps:
            return
        if step.global_steps:
            why = (
                f"all {step.global_steps} were skipped; in the latest, {step.monitor.why_skipped()}"
            )
        else:
            why = (
                f"it had {step.pending} iterations, and cumulative_iters is "
                f"{step.accumulation_steps}"
            )
        warnings.warn(f"the run has ended with no update to the weights: {why}", stacklevel=2)


def _clip_options(clip: Any) -> dict[str, float]:
    if not isinstance(clip, Mapping) or set(clip) - {"norm_type"} != {"max_norm"}:
        raise ValueError(f"grad_clip must be a dict of max_norm and norm_type, but got {clip!r}")
    order = clip.get("norm_type", 2)
    return {
        "clip_norm": checks.number("grad_clip: max_norm", clip["max_norm"], positive=True),
        "norm_type": math.inf if order == "inf" else order,
    }


class MixedPrecisionHook(Hook):
    """Computes in "float16" or "bfloat16" inside an iteration. `loss_scale` is a `TrainStep`'s."""

    PRIORITY = 40

    def __init__(self, loss_scale: Any = None, dtype: str = "float16") -> None:
        self.loss_scale = loss_scale
        self.dtype = checks.choice("dtype", dtype, ("float16", "bfloat16"))

    def step_options(self, trainer: Any) -> dict[str, Any]:
        return {"amp": self.dtype, "loss_scale": self.loss_scale}


class MovingAverageHook(Hook):
    """Keeps a moving average of the weights, which evaluation uses and checkpoints hold."""

    def __init__(self, decay: float = 0.999) -> None:
        self.decay = checks.fraction("decay", decay)

    def step_options(self, trainer: Any) -> dict[str, Any]:
        return {"average_decay": self.decay}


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
