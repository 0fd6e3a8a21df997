"""Saving and loading all that a `TrainStep` depends on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mindspore import Tensor, nn

from ..engine.adapter import Adapter
from ..files import PathLike
from ..parallel.agreement import together
from ..signals import handlers_deferred
from .layout import Item
from .reading import Saved
from .state import StepState, StepTensors
from .writing import save


@dataclass(frozen=True)
class Counts:
    """Where a step stands, and the settings that give its pending micro-batches their meaning."""

    global_steps: int
    pending: int
    accumulation_steps: int
    weight_key: str | int | None


class Saver:
    """Carries out `TrainStep.save_checkpoint` and `TrainStep.load_checkpoint`."""

    def __init__(self, network: nn.Cell, optimizer: Adapter, step: StepTensors) -> None:
        self._state = StepState(network, optimizer, step)

    def save(
        self,
        directory: PathLike,
        tag: str | int | None,
        counts: Counts,
        sums: Sequence[Tensor],
        client_state: Any,
        exclude_frozen: bool,
    ) -> Path:
        facts = {**self._state.facts(), **asdict(counts), "client_state": client_state}
        facts["frozen"] = frozen = self._state.base.describe() if exclude_frozen else {}
        items = self._state.items(sums if counts.pending else (), frozen)
        tag = f"global_step{counts.global_steps}" if tag is None else tag
        return save(directory, tag, items, facts)

    @contextmanager
    def loading(
        self,
        directory: PathLike,
        tag: str | int | None,
        counts: Counts,
        room: Callable[[], Sequence[Tensor]],
        with_optimizer: bool,
        check: Callable[[Any, str], None] | None,
    ) -> Iterator[tuple[Counts, Sequence[Tensor], Any]]:
        """Load, and give the counts to go on with, the sums of gradients and the `client_state`.

        `room` gives the tensors for the sums, if micro-batches are pending.
        No signal handler runs until the end of the block: it would find half a checkpoint.
        """
        with handlers_deferred(), Saved(directory, tag) as saved:
            facts = saved.facts
            pending = facts["pending"] if with_optimizer else 0
            sums = room() if pending else ()
            items: dict[str, Item] = {}
            client_state = None

            def prepare() -> None:
                nonlocal client_state
                client_state = saved.client_state()
                if check is not None:
                    check(client_state, str(saved))
                if pending:
                    _check_pending(saved, counts)
                items.update(self._state.select(saved, sums, with_optimizer))

            together(prepare)
            self._state.base.check(saved)
            together(lambda: self._state.load(saved, items, with_optimizer))
            counts = replace(counts, global_steps=facts["global_steps"], pending=pending)
            yield counts, sums, client_state


def _check_pending(saved: Saved, counts: Counts) -> None:
    facts = saved.facts
    for key in ("accumulation_steps", "weight_key"):
        if facts.get(key) != getattr(counts, key):
            raise ValueError(
                f"{saved} was saved after {facts['pending']} of {facts['accumulation_steps']} "
                f"micro-batches, but {key} is now {getattr(counts, key)!r}"
            )
