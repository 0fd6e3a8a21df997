"""The two collectives that sharded Muon needs, on every device.

On CPU, MindSpore has AllGather and Broadcast only over the whole world. Over a smaller group both
are done here as an AllReduce in which each rank fills what it does not send with zeros.

Ranks own different matrices and so compile different graphs. The compiler is free to order their
collectives differently, and drops one whose result a rank does not use; either would hang the job.
So each collective takes `after`, the values that must exist before it starts, and callers chain
them.
"""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from .groups import group_name, rank, world_size


def needs_all_reduce(ranks: Sequence[int]) -> bool:
    """Whether AllReduce is the only collective that runs over `ranks`."""
    return ms.get_context("device_target") == "CPU" and len(ranks) < world_size()


class AllGather(nn.Cell):
    """Stack the equally long vectors of `ranks` as the rows of a matrix."""

    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__()
        self.size = len(ranks)
        self.place = ranks.index(rank())
        self.padded = needs_all_reduce(ranks)
        kind = ops.AllReduce if self.padded else ops.AllGather
        self.collective = kind(group=group_name(ranks))

    def construct(self, vector: Tensor, after: Any) -> Tensor:
        vector = ops.depend(vector, after)
        if self.padded:
            zeros = (ops.zeros_like(vector),)
            vector = ops.concat(
                zeros * self.place + (vector,) + zeros * (self.size - self.place - 1)
            )
        return self.collective(vector).reshape(self.size, -1)


class Broadcast(nn.Cell):
    """Give all `ranks` the vector of rank `root`. The others pass zeros of the same length."""

    def __init__(self, ranks: Sequence[int], root: int) -> None:
        super().__init__()
        self.padded = needs_all_reduce(ranks)
        group = group_name(ranks)
        self.collective = (
            ops.AllReduce(group=group) if self.padded else ops.Broadcast(ranks.index(root), group)
        )

    def construct(self, vector: Tensor, after: Any) -> Tensor:
        vector = ops.depend(vector, after)
        if self.padded:
            return self.collective(vector)
        return self.collective((vector,))[0]
