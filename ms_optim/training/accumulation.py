"""What the micro-batches of one update add up to."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from .. import aclnn
from ..tensors import overwrite, widen


class Accumulator(nn.Cell):
    """The weighted sums of the micro-batches' scaled gradients and losses.

    Args:
        sums: Whether gradients are summed at all. If not, there is one micro-batch.

    Attributes:
        sums: One float32 Parameter for each weight, or none.
        held: Without sums, the gradients between `backward` and `apply`.
        loss: The sum of the losses.
        weight: The sum of the micro-batches' weights, which are 1 without a `weight_key`.
    """

    def __init__(self, weights: ParameterTuple, sums: bool) -> None:
        super().__init__(auto_prefix=False)
        self.active = sums
        self.sums = ParameterTuple(new_sums(weights) if sums else ())
        self.held: tuple[Tensor, ...] = ()
        self.loss = Parameter(Tensor(0, ms.float32), "train_step.loss_sum", False)
        self.weight = Parameter(Tensor(0, ms.float32), "train_step.weight_sum", False)

    def add(self, loss: Tensor, grads: tuple[Tensor, ...]) -> None:
        """Graph code: add a micro-batch."""
        aclnn.assign(self.loss, self.loss + loss)
        aclnn.assign(self.weight, self.weight + 1)
        if self.active:
            ops.HyperMap()(_add, self.sums, grads)

    def add_weighted(self, loss: Tensor, grads: tuple[Tensor, ...], weight: Tensor) -> None:
        """Graph code: the same, `weight` times."""
        # The mean over no tokens is NaN, which a product with 0 would not remove.
        if ops.logical_and(weight > 0, ops.isfinite(weight)):
            aclnn.assign(self.loss, self.loss + weight * loss)
            aclnn.assign(self.weight, self.weight + weight)
            ops.HyperMap()(ops.partial(_add_weighted, weight), self.sums, grads)

    def clear(self) -> None:
        """Graph code: start over."""
        ops.HyperMap()(aclnn.clear, self.sums + (self.loss, self.weight))

    def discard(self) -> None:
        """The same from Python."""
        for total in (*self.sums, self.loss, self.weight):
            overwrite(total, Tensor(np.zeros(total.shape, np.float32)))
        self.held = ()


def new_sums(weights: ParameterTuple) -> list[Parameter]:
    return [
        Parameter(Tensor(np.zeros(p.shape, np.float32)), f"train_step.sum.{p.name}", False)
        for p in weights
    ]


def _add(total: Parameter, grad: Tensor) -> Tensor:
    return aclnn.assign_add(total, widen(grad))


def _add_weighted(weight: Tensor, total: Parameter, grad: Tensor) -> Tensor:
    return aclnn.assign_add(total, weight * widen(grad))
