"""Hooks that save checkpoints."""

from typing import Any

from ... import checks
from ...parallel import rank
from ...training import checkpoint
from ..hook import PeriodicHook
from .evaluation import MetricHook


class CheckpointHook(PeriodicHook):
    """Saves in `work_dir/checkpoints` once in `interval` epochs, or iterations, and at the end.

    Args:
        keep_last: Delete this run's older checkpoints, so that this many remain. None keeps all.
    """

    PRIORITY = 70

    def __init__(
        self, interval: int = 1, by_epoch: bool = True, keep_last: int | None = None
    ) -> None:
        super().__init__(interval, by_epoch)
        self.keep_last = None if keep_last is None else checks.integer("keep_last", keep_last)
        self.tags: list[str] = []

    def act(self, trainer: Any) -> None:
        # The checkpoint lists the tags that are about to go too, in case a kill comes between.
        before = self.tags
        self.tags = [*(tag for tag in before if tag != trainer.tag), trainer.tag]
        try:
            trainer.save_checkpoint()
        except BaseException:
            self.tags = before
            raise
        self._prune(trainer)

    def _prune(self, trainer: Any) -> None:
        while self.keep_last and len(self.tags) > self.keep_last:
            if rank() == 0:
                checkpoint.delete(trainer.checkpoint_dir, self.tags[0])
            self.tags = self.tags[1:]

    def after_run(self, trainer: Any) -> None:
        if trainer.tag not in self.tags:
            self.act(trainer)
        self._prune(trainer)

    def state_dict(self) -> Any:
        return self.tags

    def load_state_dict(self, state: Any) -> None:
        self.tags = list(state)


class BestCheckpointHook(MetricHook):
    """Saves in `work_dir/best` whenever an evaluation's `metric` is the best so far."""

    PRIORITY = 70

    def after_val(self, trainer: Any) -> None:
        super().after_val(trainer)
        if self.since_best == 0:
            trainer.save_checkpoint(trainer.work_dir / "best", "best")
