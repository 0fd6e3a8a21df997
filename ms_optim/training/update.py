"""The second half of a step: reduce, unscale, test, clip, and update or skip."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from ..offload.moments import InFile
from ..parallel import ShardLayout
from ..tensors import widen
from .adapter import Adapter
from .buffers import Buffers
from .layer_stats import GradientRms
from .loss_scale import Scaler
from .norm import GlobalNorm
from .rate import Rate
from .replicas import Average


class Update(nn.Cell):
    """Takes the sums of an update's scaled gradients, losses and weights; says if it updated.

    Args:
        micro_batches: What the sums are divided by, or None for the sum of the weights.

    Attributes:
        frozen: For each weight, whether its gradient is taken as 0. A change needs a new graph.
        probes: After a skip, a number for each gradient that is finite only if that was.
    """

    def __init__(
        self,
        optimizer: Adapter,
        scaler: Scaler,
        rate: Rate,
        buffers: Buffers,
        gradient_rms: GradientRms | None,
        *,
        micro_batches: int | None,
        clip_norm: float | None,
        norm_type: float,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.scaler, self.rate = optimizer.cell, scaler, rate
        self.running, self.gradient_rms = buffers, gradient_rms
        self.micro_batches, self.clip_norm = micro_batches, clip_norm
        self.unscales = scaler.active or micro_batches != 1
        self.rescales = self.unscales or clip_norm is not None
        layouts, number = optimizer.layouts, ShardLayout.whole((2,))
        self.average = Average([*layouts, number]) if len(number.replicas) > 1 else None
        self.two_norm = GlobalNorm(layouts, 2, optimizer.native)
        self.other_norm = None if norm_type == 2 else GlobalNorm(layouts, norm_type, False)
        self.narrows = optimizer.is_stock
        self.frozen = (False,) * len(layouts)
        self.grad_norm = Parameter(Tensor(0, ms.float32), "train_step.grad_norm", False)
        self.mean_loss = Parameter(Tensor(np.nan, ms.float32), "train_step.mean_loss", False)
        self.skipped = Parameter(Tensor(0, ms.int32), "train_step.skipped", False)
        self.probes = Parameter(np.zeros(len(layouts), np.float32), "train_step.probes", False)
        # A Parameter that only a branch uses keeps its old memory in the graph after `set_data`.
        used = (*optimizer.weights, *optimizer.cell.get_parameters(), *buffers.live)
        self.__dict__["in_branches"] = tuple(
            {id(param): param for param in used if not isinstance(param, InFile)}.values()
        )

    def construct(self, grads: tuple[Tensor, ...], loss: Tensor, weight: Tensor | None) -> Tensor:
        grads = ops.Map()(_prepare, grads, self.frozen)
        if self.average is not None:
            means = self.average(grads + (ops.stack((loss, loss if weight is None else weight)),))
            grads, loss, weight = means[:-1], means[-1][0], means[-1][1]
        count: Any = weight if self.micro_batches is None else self.micro_batches
        ops.assign(self.mean_loss, loss / count if self.unscales else loss)
        norm = self.two_norm(grads)
        finite = ops.isfinite(norm)
        if self.other_norm is not None:
            norm = ops.select(finite, self.other_norm(ops.depend(grads, norm)), norm)
        updates = finite
        if self.micro_batches is None:
            updates = ops.logical_and(finite, count > 0)
            count = ops.select(count > 0, count, ops.ones_like(count))
        # One factor unscales, averages and clips, so the gradients are gone through only once.
        factor = 1.0
        if self.unscales:
            factor = 1 / (self.scaler.scale * count)
            norm = norm * factor
        if self.gradient_rms is not None:
            self.gradient_rms(grads, factor)
        if self.clip_norm is not None:
            factor = factor * ops.minimum(self.clip_norm / (norm + 1e-6), 1.0)
        ops.assign(self.grad_norm, ops.depend(norm, self.in_branches))
        self.rate()
        if updates:
            if self.rescales:
                grads = ops.Map()(ops.partial(ops.mul, factor), grads)
            if self.narrows:
                grads = ops.Map()(_narrow, grads, self.optimizer.parameters)
            self.optimizer(grads)
            self.rate.advance()
        else:
            self.rate.skip()
            self.running.restore()
            ops.assign(self.skipped, self.skipped + 1)
            ops.assign(self.probes, ops.stack(ops.Map()(ops.ReduceSum(), grads)))
        if self.scaler.dynamic:
            self.scaler(finite)
        return updates


def _prepare(grad: Tensor, frozen: bool) -> Tensor:
    return ops.zeros_like(widen(grad)) if frozen else widen(grad)


def _narrow(grad: Tensor, weight: Parameter) -> Tensor:
    return grad if weight.dtype == ms.float32 else grad.astype(weight.dtype)
