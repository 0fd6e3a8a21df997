"""The norm of all the gradients together, with each shard counted once."""

import math
from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from ..native.kernel import Kernel
from ..parallel import ShardLayout
from ..tuples import pick
from .replicas import by_replicas

# Times this, the largest float32 has a square of 8e28.
_SHRINK = 2.0**-80


class GlobalNorm(nn.Cell):
    """The p-norm of averaged float32 gradients, the same number on every rank.

    The 2-norm is not finite if any entry on any rank is not, so it is also the test of overflow.
    """

    def __init__(self, layouts: Sequence[ShardLayout], order: float, native: bool) -> None:
        super().__init__(auto_prefix=False)
        self.kernel = Kernel("mso_global_norm", [((1,), ms.float32)]) if native else None
        self.order, self.largest = order, math.isinf(order)
        self.sharded = any(layout.sharded for layout in layouts)
        if self.sharded:
            groups = by_replicas(layouts)
            self.indices = tuple(groups.values())
            self.shares = tuple(len(replicas) ** (-1 / order) for replicas in groups)
            self.all_gather = ops.AllGather()

    def construct(self, grads: tuple[Tensor, ...]) -> Tensor:
        if not self.sharded:
            return self.local(grads)
        parts: tuple[Tensor, ...] = ()
        for indices, share in zip(self.indices, self.shares):
            parts = parts + (self.local(pick(grads, indices)) * share,)
        return self.local((self.all_gather(ops.stack(parts)),))

    def local(self, values: tuple[Tensor, ...]) -> Tensor:
        if self.order == 2 and self.kernel is not None:
            return self.kernel(*values)[0].reshape(())
        if self.order == 2:
            norm = ops.sqrt(ops.addn(ops.HyperMap()(_sum_of_squares, values)))
            if ops.isinf(norm):  # the square of a finite entry may have overflowed
                shrunk = ops.HyperMap()(ops.partial(ops.mul, _SHRINK), values)
                norm = ops.sqrt(ops.addn(ops.HyperMap()(_sum_of_squares, shrunk))) / _SHRINK
            return norm
        largest = ops.amax(ops.stack(ops.HyperMap()(_largest, values)))
        if self.largest:
            return largest
        # Powers of scaled gradients would soon overflow.
        unit = ops.maximum(largest, 1e-30)
        powers = ops.HyperMap()(ops.partial(_sum_of_powers, unit, self.order), values)
        return unit * ops.pow(ops.addn(powers), 1 / self.order)


def _sum_of_squares(value: Tensor) -> Tensor:
    return ops.ReduceSum()(ops.square(value))


def _largest(value: Tensor) -> Tensor:
    return ops.amax(ops.abs(value))


def _sum_of_powers(unit: Tensor, order: float, value: Tensor) -> Tensor:
    return ops.ReduceSum()(ops.pow(ops.abs(value) / unit, order))
