"""Hooks that report. They act on rank 0 alone."""

import json
import math
from typing import Any

from tqdm import tqdm

from ... import checks
from ...parallel import rank
from ..hook import Hook


class ProgressHook(Hook):
    """A bar with the loss, the rate, the latest validation loss and the time left."""

    PRIORITY = 90

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = checks.flag("enabled", enabled)
        self._bar: Any = None

    def after_train_iter(self, trainer: Any) -> None:
        if not self.enabled or rank() or trainer.step.loss is None:
            return
        if self._bar is None:  # only now, so that compiling does not count towards the time left
            total = trainer.max_epochs * len(trainer.train_dataloader)
            self._bar = tqdm(total=total, initial=trainer.iter, unit="step", mininterval=0.5)
        text = f"loss={trainer.loss:.4f} lr={trainer.step.learning_rate:.2e}"
        if "loss" in trainer.metrics:
            text += f" val={trainer.metrics['loss']:.4f}"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()

    def after_run(self, trainer: Any) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class _Logger(Hook):
    PRIORITY = 90

    def __init__(self, interval: int = 10) -> None:
        self.interval = checks.integer("interval", interval)

    def write(self, trainer: Any, mode: str, values: dict[str, float]) -> None:
        raise NotImplementedError

    def after_train_iter(self, trainer: Any) -> None:
        step, last = trainer.step, trainer.inner_iter + 1 == len(trainer.train_dataloader)
        due = last or (trainer.iter + 1) % self.interval == 0
        if due and rank() == 0 and step.loss is not None:
            values = {"loss": trainer.loss, "lr": step.learning_rate, "grad_norm": step.grad_norm}
            if step.amp:
                values.update(loss_scale=step.loss_scale, skipped_steps=step.skipped_steps)
            self.write(trainer, "train", values)

    def after_val(self, trainer: Any) -> None:
        if rank() == 0:
            self.write(trainer, "val", trainer.metrics)


class JsonLoggerHook(_Logger):
    """Appends to `work_dir/log.jsonl` once in `interval` iterations, and after each evaluation."""

    def write(self, trainer: Any, mode: str, values: dict[str, float]) -> None:
        numbers = {key: float(x) if math.isfinite(x) else None for key, x in values.items()}
        record = {"mode": mode, "epoch": trainer.epoch, "iter": trainer.iters_done, **numbers}
        with open(trainer.work_dir / "log.jsonl", "a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


class TensorBoardHook(_Logger):
    """Writes the same numbers to `work_dir/tensorboard`."""

    def __init__(self, interval: int = 10) -> None:
        super().__init__(interval)
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise ImportError(
                "TensorBoardHook needs: pip install 'ms_optim[tensorboard]'"
            ) from None
        self._open = SummaryWriter
        self._writer: Any = None

    def write(self, trainer: Any, mode: str, values: dict[str, float]) -> None:
        self._writer = self._writer or self._open(str(trainer.work_dir / "tensorboard"))
        for key, value in values.items():
            self._writer.add_scalar(f"{mode}/{key}", value, trainer.iters_done)

    def after_run(self, trainer: Any) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
