"""The norm of all the gradients together, with each shard counted once."""

import math
from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from ..native.kernel import Kernel
from ..parallel import ShardLayout
from ..tuples import each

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
            norms = ops.stack(each(ops.partial(_norm, self.order), grads))
            return _norm(self.order, norms), norms
        total, norms = _two_norms(grads)
        if ops.isinf(total):  # the square of a finite entry may have overflowed
            total, norms = _two_norms(each(ops.partial(ops.Mul(), _SHRINK), grads))
            total, norms = total / _SHRINK, norms / _SHRINK
        return total, norms


def _two_norms(values: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    sums = ops.Stack()(each(ops.ReduceSum(), each(ops.Square(), values)))
    return ops.sqrt(ops.ReduceSum()(sums)), ops.sqrt(sums)


def _norm(order: float, value: Tensor) -> Tensor:
    sizes = ops.abs(value)
    largest = ops.amax(sizes)
    if order == math.inf:
        return largest
    unit = ops.maximum(largest, 1e-30)  # powers of scaled gradients would soon overflow
    return unit * ops.pow(ops.ReduceSum()(ops.pow(sizes / unit, order)), 1 / order)
