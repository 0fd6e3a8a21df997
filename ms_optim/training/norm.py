"""The norm of all the gradients together, with each shard counted once."""

import math
from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from ..native.kernel import Kernel
from ..parallel import ShardLayout

# Times this, the largest float32 has a square of 8e28.
_SHRINK = 2.0**-80


class GlobalNorm(nn.Cell):
    """The p-norm of averaged float32 gradients, and the vector of each one's own p-norm.

    The first is the same number on every rank, and the second is of this rank's shards. A 2-norm
    is finite only if all its entries are, so it is also the test of overflow.
    """

    def __init__(self, layouts: Sequence[ShardLayout], order: float, native: bool) -> None:
        super().__init__(auto_prefix=False)
        self.order, self.kernel, self.shares = float(order), None, None
        self.one, self.large = Tensor(1, ms.float32), Tensor(1 / _SHRINK, ms.float32)
        if native and order == 2:
            self.kernel = Kernel("mso_global_norm", [((1 + len(layouts),), ms.float32)])
        if any(layout.sharded for layout in layouts):
            shares = [len(layout.replicas) ** (-1 / order) for layout in layouts]
            self.shares, self.all_gather = Tensor(shares, ms.float32), ops.AllGather()

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        total, norms = self.local(grads)
        if self.shares is not None:
            own = _norm(self.order, norms * self.shares)
            total = _norm(self.order, self.all_gather(own.reshape(1)))
        return total, norms

    def local(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        if self.kernel is not None:
            found = self.kernel(*grads)[0]
            return ops.slice(found, (0,), (1,)).reshape(()), ops.slice(found, (1,), (len(grads),))
        if self.order != 2:
            norms = ops.stack(ops.HyperMap()(ops.partial(_norm, self.order), grads))
            return _norm(self.order, norms), norms
        sums, unit = ops.Stack()(ops.HyperMap()(_sum_of_squares, grads)), self.one
        if ops.isinf(ops.ReduceSum()(sums)):  # the square of a finite entry may have overflowed
            sums, unit = ops.Stack()(ops.HyperMap()(_sum_of_shrunk_squares, grads)), self.large
        return ops.sqrt(ops.ReduceSum()(sums)) * unit, ops.sqrt(sums) * unit


def _sum_of_squares(value: Tensor) -> Tensor:
    return ops.ReduceSum()(ops.square(value))


def _sum_of_shrunk_squares(value: Tensor) -> Tensor:
    return _sum_of_squares(value * _SHRINK)


def _norm(order: float, value: Tensor) -> Tensor:
    sizes = ops.abs(value)
    largest = ops.amax(sizes)
    if order == math.inf:
        return largest
    unit = ops.maximum(largest, 1e-30)  # powers of scaled gradients would soon overflow
    return unit * ops.pow(ops.ReduceSum()(ops.pow(sizes / unit, order)), 1 / order)
