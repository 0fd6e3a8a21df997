"""One training step, from a micro-batch to updated weights."""

import inspect
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn

from .. import checks
from ..files import PathLike
from ..parallel import ShardLayout, rank, world_size
from ..tensors import overwrite
from . import checkpoint, graphs, replicas
from .buffers import Buffers
from .gradients import Gradients, Objective, differentiable_dicts, unpack
from .loss_scale import LossScale, Scaler
from .precision import HalfPrecision, wants_half
from .rate import Rate, warn_of_fixed_momentum
from .state import StepState
from .update import Update

_log = logging.getLogger("ms_optim")


class TrainStep:
    """Forward, backward and update, with accumulation, clipping and mixed precision.

    An update whose gradient is not finite on some rank is skipped on all of them. Under `msrun`,
    replicas start from the first one's weights and their gradients are averaged once per update.

    Args:
        network: Takes a micro-batch. Returns the loss, or a tuple or dict that holds it.
        optimizer: One of ours, or any `nn.Optimizer`.
        clip_norm: The largest global norm that the raw gradient may have, or None.
        accumulation_steps: The number of micro-batches whose mean gradient makes one update.
        amp: "float16" computes in float16. The weights and the network itself stay as they are.
        loss_scale: A number, "dynamic" or a `LossScale`. None is dynamic with `amp`, else 1.
        norm_type: The p of the norm that is clipped; `math.inf` for the largest entry.
        loss_keys: The keys or indices of the outputs whose sum is the loss. By default "loss" of
            a dict, and the first of a tuple.
        schedule: A rate schedule for an optimizer that was built with a constant rate.
        schedule_by: Whether `schedule` counts each "update", or the "epoch" of `set_epoch`.
        log_every: Log to the logger "ms_optim", at level INFO, once in this many updates.

    Attributes:
        global_steps: The updates so far, skipped ones included.
        pending: The micro-batches that have accumulated towards the next update.
        loss: The latest micro-batch's loss, unscaled.
        swap_manager: The `SwapManager` that was built on this step, if any.
        micro_batch_size: What a config gave to `from_config`, or None.
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        *,
        clip_norm: float | None = None,
        accumulation_steps: int = 1,
        amp: Any = None,
        loss_scale: float | str | LossScale | None = None,
        norm_type: float = 2.0,
        loss_keys: str | int | Sequence[str | int] | None = None,
        schedule: nn.Cell | None = None,
        schedule_by: str = "update",
        log_every: int | None = None,
    ) -> None:
        _check_pair(network, optimizer)
        if clip_norm is not None:
            clip_norm = checks.number("clip_norm", clip_norm, positive=True)
        if norm_type != math.inf:
            norm_type = checks.number("norm_type", norm_type, positive=True)
        self.network, self.optimizer = network, optimizer
        self.accumulation_steps = checks.integer("accumulation_steps", accumulation_steps)
        self.amp = "float16" if wants_half(amp) else None
        self.objective = Objective(network, _check_loss_keys(loss_keys))
        self.global_steps = 0
        self.pending = 0
        self.loss: Tensor = None
        self._log_every = None if log_every is None else checks.integer("log_every", log_every)
        self._by_epoch = checks.choice("schedule_by", schedule_by, ("update", "epoch")) == "epoch"

        weights = optimizer.parameters
        self._layouts = getattr(optimizer, "layouts", None) or [
            ShardLayout.whole(weight.shape) for weight in weights
        ]
        self._half = HalfPrecision(network) if self.amp else None
        self._scaler = Scaler(("dynamic" if self.amp else 1) if loss_scale is None else loss_scale)
        self._buffers = Buffers(network)
        self._rate = Rate(optimizer, schedule, self._by_epoch)
        self._update = Update(
            *(optimizer, self._layouts, self._scaler, self._rate, self._buffers),
            micro_batches=self.accumulation_steps,
            clip_norm=clip_norm,
            norm_type=norm_type,
        )
        self._sums = ParameterTuple(self._new_sums() if self.accumulation_steps > 1 else ())
        self._held: tuple[Tensor, ...] = ()  # between the halves, when nothing accumulates
        self._is_first = Tensor(False), Tensor(True)
        self._signature = inspect.signature(network.construct)
        self._replicas_agree = world_size() == 1
        self._updated = False
        self._apply = graphs.Apply(self._update, self._sums)
        self._forwards: dict[tuple[bool, bool], nn.Cell] = {}
        self.gradients = Gradients(self.objective, weights)
        self.swap_manager: Any = None
        self.micro_batch_size: int | None = None
        scaler, update = self._scaler, self._update
        self._state = StepState(
            *(network, optimizer, self._layouts),
            progress=(update.skipped, update.grad_norm, self._rate.latest),
            position=self._rate.position,
            scaler=(scaler.scale, scaler.good_updates, scaler.overflows) if scaler.dynamic else (),
            kept={live.name: kept for live, kept in zip(self._buffers.live, self._buffers.kept)},
        )

    def __call__(self, /, *batch: Any, **named: Any) -> Tensor:
        """Run one micro-batch, update if it was the last one needed, and return its loss."""
        self._both_halves(False, batch, named)
        return self.loss

    def run(self, /, *batch: Any, **named: Any) -> Any:
        """As calling the step, but return what the network returned."""
        return self._both_halves(True, batch, named)

    def backward(self, /, *batch: Any, **named: Any) -> Any:
        """Run forward and backward on one micro-batch, and return what the network returned."""
        inputs = self._begin(batch, named)
        with self._micro_batch(inputs):
            self.loss, keys, values, *grads = self._backward(*inputs)
        self._held = tuple(grads)
        self.pending += 1
        return unpack(keys, values)

    def apply(self) -> bool:
        """Update if enough micro-batches have accumulated. Returns whether that was so."""
        if self.pending < self.accumulation_steps:
            return False
        grads, self._held, self.pending = self._held, (), 0
        with self._offload_checked():
            finite = self._apply(*grads)
        if self.swap_manager:
            finite.asnumpy()  # waits for the graph
            self.swap_manager.after_update()
        self._count_update()
        return True

    def forward(self, /, *batch: Any, **named: Any) -> Any:
        """Return the network's outputs in the step's precision; nothing accumulates."""
        return self._forward(True, batch, named)

    def forward_float32(self, /, *batch: Any, **named: Any) -> Any:
        """As `forward`, but without mixed precision."""
        return self._forward(False, batch, named)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch, from 0, this is. Only a schedule with `schedule_by="epoch"` cares."""
        epoch = checks.integer("epoch", epoch, minimum=0)
        if self._by_epoch:
            overwrite(self._rate.position, Tensor(epoch, ms.int32))

    def save_checkpoint(
        self, directory: PathLike, tag: str | int | None = None, client_state: Any = None
    ) -> Path:
        """Save all that the next step depends on in `directory/tag`, and return that path.

        The tag is `global_step{N}` by default; one that exists is replaced atomically.
        `client_state` is any JSON value. All ranks call this together, on a shared directory.
        """
        self._check_offload()
        self._align_replicas()
        facts = {
            "optimizer": self._state.optimizer_kind,
            "global_steps": self.global_steps,
            "pending": self.pending,
            "accumulation_steps": self.accumulation_steps,
            "client_state": client_state,
        }
        items = self._state.items((self._sums or self._held) if self.pending else ())
        tag = f"global_step{self.global_steps}" if tag is None else tag
        return checkpoint.save(directory, tag, items, facts)

    def load_checkpoint(
        self, directory: PathLike, tag: str | int | None = None, load_optimizer_states: bool = True
    ) -> Any:
        """Load a checkpoint, the latest by default, and return its `client_state`.

        One that does not fit is refused before anything changes. Without the optimizer's states,
        only the network and the counts of steps are loaded, and the rest starts afresh.
        """
        whole = checks.flag("load_optimizer_states", load_optimizer_states)
        saved = checkpoint.Saved(directory, tag)
        pending = saved.facts["pending"] if whole else 0
        if pending and saved.facts["accumulation_steps"] != self.accumulation_steps:
            raise ValueError(
                f"{saved} was saved after {pending} of {saved.facts['accumulation_steps']} "
                f"micro-batches, but accumulation_steps is now {self.accumulation_steps}"
            )
        held = [] if self._sums or not pending else self._new_sums()
        self._state.load(saved, (self._sums or held) if pending else (), whole)
        if not pending:
            self.discard_micro_batches()
        self._held = tuple(Tensor(total.asnumpy()) for total in held)
        self.global_steps, self.pending = saved.facts["global_steps"], pending
        self._replicas_agree = True
        return saved.facts["client_state"]

    def discard_micro_batches(self) -> None:
        """Forget the gradients that have accumulated since the last update."""
        for total in self._sums:
            overwrite(total, Tensor(np.zeros(total.shape, np.float32)))
        self._held, self.pending = (), 0

    @property
    def skipped_steps(self) -> int:
        """The updates that were skipped because a gradient was not finite."""
        return int(self._update.skipped.asnumpy())

    @property
    def loss_scale(self) -> float:
        """The scale of the next micro-batch's loss."""
        return float(self._scaler.scale.asnumpy())

    @property
    def grad_norm(self) -> float:
        """The latest update's gradient norm, unscaled and before clipping."""
        return float(self._update.grad_norm.asnumpy())

    @property
    def learning_rate(self) -> float:
        """The first parameter's rate in the latest update, or 0 before there was one."""
        return float(self._rate.latest.asnumpy())

    @property
    def gradients(self) -> nn.Cell:
        """The Cell that does forward and backward. It may be replaced between any two calls.

        `gradients(scale, *inputs)` returns what `self.objective(*inputs)` does, the loss and the
        outputs, and then the tuple of the gradients of scale·loss for `optimizer.parameters`.
        """
        return self._backward.gradients

    @gradients.setter
    def gradients(self, cell: nn.Cell) -> None:
        if not isinstance(cell, nn.Cell):
            raise TypeError(f"gradients must be a Cell, but got {cell!r}")
        for old in self.compiled if hasattr(self, "_backward") else ():
            graphs.release(old)
        self._backward = graphs.Backward(cell, self._scaler, self._buffers, self._sums)
        self._wholes = [graphs.Whole(self._backward, self._update, flag) for flag in (False, True)]

    @contextmanager
    def compute_context(self, half: bool = True) -> Iterator[None]:
        """Run or compile parts of the network as the step does, mixed precision included."""
        precision = self._half.applied() if self._half and half else nullcontext()
        with differentiable_dicts(), precision:
            yield

    @property
    def compiled(self) -> list[nn.Cell]:
        """The Cells that have been compiled from the present `gradients`."""
        cells: list[Any] = [*self._wholes, self._backward]
        return [cell for cell in cells if cell.compile_cache]

    def _new_sums(self) -> list[Parameter]:
        return [
            Parameter(Tensor(np.zeros(p.shape, np.float32)), f"train_step.sum.{p.name}", False)
            for p in self.optimizer.parameters
        ]

    @contextmanager
    def _micro_batch(self, inputs: tuple[Any, ...], updates: bool = False) -> Iterator[None]:
        manager = self.swap_manager
        swap = manager.micro_batch(inputs, updates) if manager else nullcontext()
        with swap, self.compute_context():
            yield

    def _both_halves(
        self, with_outputs: bool, batch: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        if self.accumulation_steps > 1:
            # Apart, the network is compiled once rather than with and without the update.
            outputs = self.backward(*batch, **named)
            self.apply()
            return outputs
        inputs = self._begin(batch, named)
        with self._micro_batch(inputs, updates=True), self._offload_checked():
            self.loss, keys, values = self._wholes[with_outputs](*inputs)
        self._count_update()
        return unpack(keys, values)

    def _begin(self, batch: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if self.pending >= self.accumulation_steps:
            raise RuntimeError("an update is due: call apply() before the next micro-batch")
        inputs = self._inputs(batch, named)
        if not self.network.training:
            self.network.set_train(True)
        self._align_replicas()
        return (self._is_first[self.pending == 0], *inputs)

    def _inputs(self, batch: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        try:
            self._signature.bind(*batch, **named)
        except TypeError as error:
            raise TypeError(
                f"the batch does not fit {type(self.network).__name__}.construct"
                f"{self._signature}: {error}"
            ) from None
        names = tuple(sorted(named))
        values = (*batch, *(named[name] for name in names))
        # An array would be a constant of the graph, compiled anew for each batch.
        arrays = np.ndarray | np.generic
        return (names, *(Tensor(value) if isinstance(value, arrays) else value for value in values))

    def _forward(self, half: bool, batch: tuple[Any, ...], named: dict[str, Any]) -> Any:
        inputs = self._inputs(batch, named)
        half = half and self._half is not None
        key = half, bool(self.network.training)  # a compiled graph would notice neither changing
        if key not in self._forwards:
            self._forwards[key] = graphs.Forward(self.network)
        with self.compute_context(half):
            return unpack(*self._forwards[key](*inputs))

    def _align_replicas(self) -> None:
        if not self._replicas_agree:
            replicas.broadcast(self.optimizer.parameters, self._layouts)
            self._replicas_agree = True

    def _check_offload(self) -> None:
        if hasattr(self.optimizer, "check_offload"):
            self.optimizer.check_offload()

    @contextmanager
    def _offload_checked(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # MindSpore cannot run a graph again once it has raised.
            self._apply = graphs.Apply(self._update, self._sums)
            self.gradients = self.gradients
            raise
        finally:
            self._check_offload()

    def _count_update(self) -> None:
        self.global_steps += 1
        if not self._updated:
            self._updated = True
            if self.grad_norm == 0:
                warnings.warn(
                    "every gradient of the first update is zero; in graph mode none flows through "
                    "code that MindSpore leaves to Python, such as an OrderedDict or a dataclass",
                    stacklevel=3,
                )
        if self._log_every and self.global_steps % self._log_every == 0 and rank() == 0:
            _log.info(
                "step=%d skipped=%d lr=%.4g grad_norm=%.4g loss_scale=%g",
                *(self.global_steps, self.skipped_steps, self.learning_rate),
                *(self.grad_norm, self.loss_scale),
            )


def _check_pair(network: Any, optimizer: Any) -> None:
    if not isinstance(network, nn.Cell):
        raise TypeError(f"network must be an nn.Cell, but got {type(network).__name__}")
    if not isinstance(optimizer, nn.Optimizer):
        raise TypeError(f"optimizer must be an nn.Optimizer, but got {type(optimizer).__name__}")
    if not {id(p) for p in network.get_parameters()} & {id(p) for p in optimizer.parameters}:
        raise ValueError("the optimizer was built for another network: they share no parameter")
    mode = ms.get_auto_parallel_context("parallel_mode")
    if mode in ("semi_auto_parallel", "auto_parallel"):
        raise ValueError(f"TrainStep reduces gradients itself, and cannot run under {mode!r}")
    cycles = getattr(optimizer.learning_rate, "momentum_schedule", None) is not None
    if cycles and not hasattr(optimizer, "cycle_momentum"):
        warn_of_fixed_momentum(optimizer)


def _check_loss_keys(keys: Any) -> tuple[str | int, ...] | None:
    if keys is None:
        return None
    listed = tuple(keys) if isinstance(keys, list | tuple) else (keys,)
    if any(isinstance(key, bool) or not isinstance(key, str | int) for key in listed):
        raise TypeError(f"loss_keys must be names or indices of outputs, but got {keys!r}")
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"loss_keys must name at least one output, each once, but got {keys!r}")
    return listed
