"""The graphs that a TrainStep runs. Each is compiled when it is first called.

Their tensors come as separate arguments: passing one tuple costs more than linear time.
"""

from typing import Any

from mindspore import Parameter, ParameterTuple, Tensor, nn, ops
from mindspore.graph.api import _cell_graph_executor

from ..tensors import widen
from .buffers import Buffers
from .gradients import call, pack
from .loss_scale import Scaler
from .update import Update


class Forward(nn.Cell):
    """The network alone."""

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, names: tuple[str, ...], *inputs: Any) -> tuple[Any, Any]:
        return pack(call(self.network, names, inputs))


class Backward(nn.Cell):
    """One micro-batch. Its gradients are added to `sums`, or returned if there are none."""

    def __init__(
        self, gradients: nn.Cell, scaler: Scaler, buffers: Buffers, sums: ParameterTuple
    ) -> None:
        super().__init__(auto_prefix=False)
        self.gradients, self.scaler, self.running = gradients, scaler, buffers
        self.sums, self.accumulates = sums, len(sums) > 0

    def construct(self, first: Tensor, *inputs: Any) -> tuple[Any, ...]:
        self.running.keep(first)
        loss, outputs, grads = self.gradients(self.scaler.scale, *inputs)
        if self.accumulates:
            ops.HyperMap()(_add, self.sums, grads)
            return (loss,) + pack(outputs)
        return (loss,) + pack(outputs) + grads


class Apply(nn.Cell):
    """The update, from `sums`, or from the gradients passed in if there are none."""

    def __init__(self, update: Update, sums: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.update, self.sums, self.accumulates = update, sums, len(sums) > 0

    def construct(self, *grads: Tensor) -> Tensor:
        if not self.accumulates:
            return self.update(grads)
        finite = self.update(self.sums)
        ops.HyperMap()(_clear, self.sums)
        return finite


class Whole(nn.Cell):
    """Both halves, for a step that does not accumulate."""

    def __init__(self, backward: Backward, update: Update, with_outputs: bool) -> None:
        super().__init__(auto_prefix=False)
        self.first_half, self.update, self.with_outputs = backward, update, with_outputs

    def construct(self, first: Tensor, *inputs: Any) -> tuple[Any, ...]:
        results = self.first_half(first, *inputs)
        loss = ops.depend(results[0], self.update(results[3:]))
        return (loss, results[1], results[2]) if self.with_outputs else (loss, False, False)


def release(cell: nn.Cell) -> None:
    """Free what a Cell's compiled operators hold. That can be gigabytes, and outlives the Cell."""
    _cell_graph_executor.del_net_res(cell, cell.compile_cache)
    cell.compile_cache.clear()


def _add(total: Parameter, grad: Tensor) -> Tensor:
    return ops.assign_add(total, widen(grad))


def _clear(total: Parameter) -> Tensor:
    return ops.assign(total, ops.zeros_like(total))
