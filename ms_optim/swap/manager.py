"""The three stages of activation swap, around a `TrainStep`."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from .. import native
from .._mindspore.draws import repeated_draws
from .._mindspore.graph_proto import compiled_graph
from ..memory import peak_resident
from ..native.kernel import choose_backend
from ..offload.scratch import ScratchFile
from ..tables import table
from ..training import TrainStep
from .config import SwapConfig, SwapRunningStage
from .executor import Executor
from .policy import KEEP, SWAP, BlockProfile, search
from .profile import inner_bytes, profile

MIB = 1 << 20
# Compiling the chosen plan takes memory too, and the pool does not fit its tensors tightly.
_MARGIN = 64 * MIB
# MindSpore computes weight gradients late, so a kept block can hold as much again in gradients.
_SLACK = 2.0


class SwapManager:
    """Keeps, recomputes or swaps each block, to meet a memory target at the least cost in time.

        manager = SwapManager(step, network.blocks, SwapConfig(reduction_memory=1 << 30))
        for batch in data:
            step(*batch)
            manager.step()

    Args:
        step: The `TrainStep`, best before its first call: MindSpore never gives memory back.
        blocks: Cells of its network, each with a float Tensor as its first argument.
        automatic: Call `step()` after each micro-batch, so that the loop need not.

    Attributes:
        choices: "keep", "recompute" or "swap" for each block, as it now runs.
    """

    def __init__(
        self,
        step: TrainStep,
        blocks: Iterable[nn.Cell],
        config: SwapConfig | None = None,
        *,
        automatic: bool = False,
    ) -> None:
        if not isinstance(step, TrainStep):
            raise TypeError(f"step must be a TrainStep, but got {type(step).__name__}")
        if config is not None and not isinstance(config, SwapConfig):
            raise TypeError(f"config must be a SwapConfig, but got {type(config).__name__}")
        if step.swap_manager is not None:
            raise ValueError("this TrainStep already has a SwapManager")
        if ms.get_context("mode") != ms.GRAPH_MODE:
            raise ValueError("activation swap needs ms.set_context(mode=ms.GRAPH_MODE)")
        try:
            choose_backend("native")
        except native.Unavailable as error:
            raise native.Unavailable(f"activation swap needs the native kernels: {error}") from None
        self.config = config or SwapConfig()
        self._step, self._automatic = step, automatic
        self._blocks = list(blocks)
        self._names = _names(step.network, self._blocks)
        self._file = ScratchFile(self.config.directory, 0)
        self._workloads: set[Any] = set()
        self._profile: list[BlockProfile] = []
        self._planned_for: Any = None
        self._has_updated = False
        self._promised = math.inf  # the target, while it is being met
        self._lean_peak = self._predicted_peak = self._lean_seconds = self._seconds = math.nan
        self._install((SWAP,) * len(self._blocks))
        step.swap_manager = self

    @property
    def running_stage(self) -> SwapRunningStage:
        return self.config.stage

    def step(self) -> None:
        """Count one step, and choose the policy once warm-up is over."""
        self.config.check()
        self.config.step += 1
        wanted = self.config.target_memory, self.config.reduction_memory
        # The update needs memory too, and with accumulation may not have run during warm-up.
        measured = self._profile and self._has_updated
        if self.config.enable_executor and measured and self._planned_for != wanted:
            self._planned_for = wanted
            if (choices := self._search()) != self.choices:
                self._install(choices)
        if self._promised < math.inf and (peak := peak_resident()) > self._promised:
            warnings.warn(
                f"the process has peaked at {peak / MIB:.0f} MiB, above the target_memory of "
                f"{self._promised / MIB:.0f} MiB, through something that warm-up did not see; "
                "a lower target leaves room for it",
                stacklevel=2,
            )
            self._promised = math.inf

    def after_update(self) -> None:
        """What the `TrainStep` calls once it has updated."""
        self._has_updated = True
        if self._planned_for is None:
            self._lean_peak = self._predicted_peak = peak_resident()

    @contextmanager
    def micro_batch(self, inputs: tuple[Any, ...], updates: bool = False) -> Iterator[None]:
        """What the `TrainStep` runs each micro-batch in. `updates` if that includes the update."""
        workload = tuple((x.shape, x.dtype) for x in inputs if isinstance(x, Tensor))
        if workload not in self._workloads:
            if self._workloads:
                self._warm_up_again()
            self._workloads.add(workload)
        library, start = native.load(), time.perf_counter()
        try:
            with self._executor.rerouted():
                yield
                self._step.loss.asnumpy()  # waits for the graph
        except RuntimeError as error:
            if code := library.take_file_error():
                self._step.discard_micro_batches()
                self._install(self.choices)  # MindSpore cannot run a failed graph again
                raise self._file.error(code, "; this update was dropped") from error
            raise
        finally:
            slots = library.take_slots(self._file.descriptor)
        self._seconds = time.perf_counter() - start
        if self._planned_for is None:
            self._measure(slots)
        if updates:
            self.after_update()
        if self._automatic:
            self.step()

    def report(self) -> str:
        """Each block's measurements and choice, and the predicted and measured peak and time."""
        if not self._profile:
            return "no step has been profiled yet; every block is swapped"
        rows = [
            (
                *(name, choice, f"{block.input_bytes / MIB:.1f}", f"{block.inner_bytes / MIB:.1f}"),
                *(f"{block.compute_seconds * 1e3:.1f}", f"{block.transfer_seconds * 1e3:.1f}"),
            )
            for name, choice, block in zip(self._names, self.choices, self._profile)
        ]
        header = "block", "choice", "input MiB", "inside MiB", "forward ms", "transfer ms"
        saved = sum(block.saved_seconds(c) for block, c in zip(self._profile, self.choices))
        return (
            f"{table(header, rows)}\nstage: {self.running_stage.value}\n"
            f"peak MiB: predicted at most {self._predicted_peak / MIB:.0f}, measured "
            f"{peak_resident() / MIB:.0f}, on the leanest plan {self._lean_peak / MIB:.0f}\n"
            f"micro-batch ms: predicted {(self._lean_seconds - saved) * 1e3:.0f}, measured "
            f"{self._seconds * 1e3:.0f}"
        )

    def _install(self, choices: tuple[str, ...]) -> None:
        step, self.choices = self._step, choices
        self._inner: list[float] = []
        self._file.size = 0  # the new plan reserves its slots over the old ones
        weights = step.optimizer.parameters
        self._executor = Executor(step.objective, weights, self._blocks, choices, self._file)
        step.gradients = self._executor

    def _warm_up_again(self) -> None:
        self.config.step, self._planned_for, self._promised = 0, None, math.inf
        self._install((SWAP,) * len(self._blocks))

    def _measure(self, slots: Any) -> None:
        if not len(slots):
            raise ValueError("none of the blocks was called by the network's forward pass")
        self._inner = self._inner or self._inspect_graph()
        found = profile(len(self._blocks), slots, self._inner)
        # One policy serves all workloads, so the largest decides.
        if _input_bytes(found) >= _input_bytes(self._profile):
            self._profile, self._lean_seconds = found, self._seconds
            self._lean_peak = self._predicted_peak = peak_resident()

    def _inspect_graph(self) -> list[float]:
        """The inner bytes of each swapped call, and a warning if recomputing is not exact."""
        without = "activation swap cannot tell which blocks to keep"
        graph, halves = compiled_graph(self._step.compiled[0], without)
        if graph is None:
            return []
        if operators := repeated_draws(graph):
            warnings.warn(
                f"a block's {' and '.join(operators)} draws other numbers when it is recomputed, "
                "so the gradients are wrong; make the operator an attribute of its Cell, or call "
                "its recompute(False)",
                stacklevel=2,
            )
        return inner_bytes(graph, halves)

    def _search(self) -> tuple[str, ...]:
        blocks, target = self._profile, self.config.target_memory
        reduction, room, slack = self.config.reduction_memory, 0.0, _SLACK
        self._promised = math.inf if target is None or target < self._lean_peak else target
        if target is not None:
            room = target - self._lean_peak - _MARGIN
            if target < self._lean_peak:
                warnings.warn(
                    f"target_memory of {target / MIB:.0f} MiB cannot be met; the lowest that can "
                    f"is {self._lean_peak:.0f} bytes ({self._lean_peak / MIB:.0f} MiB)",
                    stacklevel=3,
                )
        elif reduction is not None:
            # Here it is safe to underestimate. The leanest plan, too, holds one block's inside.
            held = [b.held(KEEP) if math.isfinite(b.inner_bytes) else b.input_bytes for b in blocks]
            most = max(sum(held) - max(held), 0)
            room, slack = (
                (most - reduction - _MARGIN if reduction else 2 * sum(map(abs, held)) + 1),
                1.0,
            )
            if reduction > most:
                warnings.warn(
                    f"reduction_memory of {reduction / MIB:.0f} MiB cannot be met for certain; the "
                    f"most that can is {most:.0f} bytes ({most / MIB:.0f} MiB), at the lowest "
                    f"peak of {self._lean_peak / MIB:.0f} MiB",
                    stacklevel=3,
                )
        choices = search(blocks, room, slack)
        extra = sum(block.held(choice, _SLACK) for block, choice in zip(blocks, choices))
        self._predicted_peak = self._lean_peak + extra + _MARGIN
        return choices


def _input_bytes(blocks: list[BlockProfile]) -> float:
    return sum(block.input_bytes for block in blocks)


def _names(network: nn.Cell, blocks: list[nn.Cell]) -> list[str]:
    if not blocks:
        raise ValueError("blocks is empty; give the network's repeated layers")
    names = {id(cell): name for name, cell in network.cells_and_names()}
    seen: set[int] = set()
    for number, block in enumerate(blocks):
        if id(block) not in names:
            raise ValueError(f"block {number} is not a Cell of the step's network")
        inside = {id(cell) for _, cell in block.cells_and_names()}
        if id(block) in seen or any(id(other) in inside for other in blocks if other is not block):
            raise ValueError(f"block {number}, {names[id(block)]}, repeats or holds another block")
        seen.add(id(block))
    return [names[id(block)] for block in blocks]
