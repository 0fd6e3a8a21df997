"""Saving and loading all that a `TrainStep` depends on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mindspore import Tensor, nn

from ..files import PathLike
from ..parallel.agreement import together
from . import checkpoint
from .accumulation import Accumulator, new_sums
from .adapter import Adapter
from .moving_average import MovingAverage
from .signals import handlers_deferred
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
        self,
        directory: PathLike,
        tag: str | int | None,
        counts: Counts,
        client_state: Any,
        exclude_frozen: bool,
    ) -> Path:
        facts = {**self._state.facts(), **asdict(counts), "client_state": client_state}
        facts["frozen"] = frozen = self._state.base.describe() if exclude_frozen else {}
        total = self._accumulator
        items = self._state.items((total.sums or total.held) if counts.pending else (), frozen)
        tag = f"global_step{counts.global_steps}" if tag is None else tag
        return checkpoint.save(directory, tag, items, facts)

    @contextmanager
    def loading(
        self,
        directory: PathLike,
        tag: str | int | None,
        counts: Counts,
        with_optimizer: bool,
        check: Callable[[Any, str], None] | None,
    ) -> Iterator[tuple[Counts, Any]]:
        """Load, and give the counts to go on with and the `client_state`.

        No signal handler runs until the end of the block: it would find half a checkpoint.
        """
        total = self._accumulator
        with handlers_deferred(), checkpoint.Saved(directory, tag) as saved:
            facts = saved.facts
            pending = facts["pending"] if with_optimizer else 0
            held = [] if total.sums or not pending else new_sums(self._optimizer.weights)
            items: dict[str, checkpoint.Item] = {}
            client_state = None

            def prepare() -> None:
                nonlocal client_state
                client_state = saved.client_state()
                if check is not None:
                    check(client_state, str(saved))
                if pending:
                    _check_pending(saved, counts)
                sums = (total.sums or held) if pending else ()
                items.update(self._state.select(saved, sums, with_optimizer))

            together(prepare)
            self._state.base.check(saved)
            together(lambda: self._state.load(saved, items, with_optimizer))
            if not pending:
                total.discard()
            total.held = tuple(Tensor(values.asnumpy()) for values in held)
            yield replace(counts, global_steps=facts["global_steps"], pending=pending), client_state


def _check_pending(saved: checkpoint.Saved, counts: Counts) -> None:
    facts = saved.facts
    for key in ("accumulation_steps", "weight_key"):
        if facts.get(key) != getattr(counts, key):
            raise ValueError(
                f"{saved} was saved after {facts['pending']} of {facts['accumulation_steps']} "
                f"micro-batches, but {key} is now {getattr(counts, key)!r}"
            )
