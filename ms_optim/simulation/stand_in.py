"""A network that only tells the compiler how its Parameters are cut."""

import math
from collections.abc import Sequence

from mindspore import Parameter, ParameterTuple, Tensor, nn, ops


class StandIn(nn.Cell):
    """Takes the place of a forward pass that is slow to compile, where only the update matters.

    Its input is a vector with one number for each of the `world` ranks.

    Args:
        cuts: For each Parameter, into how many parts each dimension is cut. Neighbouring ranks
            hold neighbouring parts.
    """

    def __init__(
        self, params: Sequence[Parameter], cuts: Sequence[tuple[int, ...]], world: int
    ) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(params)
        self.views = tuple((world,) + (1,) * len(parts) for parts in cuts)
        self.products, self.sums = [], []
        for parts in cuts:
            replicas = world // math.prod(parts)
            self.products.append(ops.Mul().shard(((replicas,) + (1,) * len(parts), parts)))
            self.sums.append(ops.ReduceSum().shard(((replicas, *parts),)))

    def construct(self, batch: Tensor) -> Tensor:
        loss = 0
        for weight, view, product, total in zip(self.weights, self.views, self.products, self.sums):
            loss = loss + total(product(batch.reshape(view), weight))
        return loss
