"""Saving and loading all that a `TrainStep` depends on."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mindspore import Tensor, nn

from ..files import PathLike
from . import checkpoint
from .accumulation import Accumulator, new_sums
from .adapter import Adapter
from .moving_average import MovingAverage
from .state import StepState
from .update import Update


@dataclass(frozen=True)
class Counts:
    """Where a step stands, and the settings that give its pending micro-batches their meaning."""

    global_steps: int
    pending: int
    accumulation_steps: int
    weight_key: str | int | None


class Saver:
    """Carries out `TrainStep.save_checkpoint` and `TrainStep.load_checkpoint`."""

    def __init__(
        self,
        network: nn.Cell,
        optimizer: Adapter,
        update: Update,
        accumulator: Accumulator,
        average: MovingAverage | None,
    ) -> None:
        self._optimizer, self._accumulator = optimizer, accumulator
        self._state = StepState(network, optimizer, update, accumulator, average)

    def save(
        self, directory: PathLike, tag: str | int | None, counts: Counts, client_state: Any
    ) -> Path:
        facts = {
            "optimizer": self._optimizer.kind,
            **asdict(counts),
            "rates": self._optimizer.rates.saved(),
            "client_state": client_state,
        }
        total = self._accumulator
        items = self._state.items((total.sums or total.held) if counts.pending else ())
        tag = f"global_step{counts.global_steps}" if tag is None else tag
        return checkpoint.save(directory, tag, items, facts)

    def load(
        self,
        directory: PathLike,
        tag: str | int | None,
        counts: Counts,
        with_optimizer: bool,
        check: Callable[[Any, str], None] | None,
    ) -> tuple[Counts, Any]:
        """Return the counts to go on with, and the `client_state`."""
        saved = checkpoint.Saved(directory, tag)
        facts, total = saved.facts, self._accumulator
        if check is not None:
            check(facts["client_state"], str(saved))
        pending = facts["pending"] if with_optimizer else 0
        for key in ("accumulation_steps", "weight_key") if pending else ():
            if facts.get(key) != getattr(counts, key):
                raise ValueError(
                    f"{saved} was saved after {pending} of {facts['accumulation_steps']} "
                    f"micro-batches, but {key} is now {getattr(counts, key)!r}"
                )
        held = [] if total.sums or not pending else new_sums(self._optimizer.weights)
        self._state.load(saved, (total.sums or held) if pending else (), with_optimizer)
        if not pending:
            total.discard()
        total.held = tuple(Tensor(values.asnumpy()) for values in held)
        counts = replace(counts, global_steps=facts["global_steps"], pending=pending)
        return counts, facts["client_state"]
