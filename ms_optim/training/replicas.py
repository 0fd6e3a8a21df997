"""What the ranks that hold the same shard do together."""

import math
from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from ..parallel import ShardLayout, group_name, rank
from ..tuples import pick


def by_replicas(layouts: Sequence[ShardLayout]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Group the parameters' indices by the ranks that hold them, in the same order on all ranks."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, layout in enumerate(layouts):
        groups.setdefault(layout.replicas, []).append(index)
    return {replicas: tuple(indices) for replicas, indices in groups.items()}


class Average(nn.Cell):
    """Averages each float32 gradient over its replicas, in one AllReduce per set of replicas."""

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        super().__init__(auto_prefix=False)
        groups = by_replicas(layouts)
        self.buckets = nn.CellList(
            [
                _Bucket(replicas, indices, [layouts[index].local_shape for index in indices])
                for replicas, indices in groups.items()
            ]
        )
        order = [index for indices in groups.values() for index in indices]
        self.places = tuple(sorted(range(len(order)), key=order.__getitem__))

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        means: tuple[Tensor, ...] = ()
        for bucket in self.buckets:
            # Collectives must start in the same order on every rank.
            means = means + bucket(ops.depend(grads, means) if means else grads)
        return pick(means, self.places)


class _Bucket(nn.Cell):
    def __init__(
        self, replicas: tuple[int, ...], indices: tuple[int, ...], shapes: list[tuple[int, ...]]
    ) -> None:
        super().__init__(auto_prefix=False)
        self.indices, self.shapes, self.count = indices, tuple(shapes), len(replicas)
        self.sizes = tuple(math.prod(shape) for shape in shapes)
        self.starts = tuple(sum(self.sizes[:index]) for index in range(len(shapes)))
        if self.count > 1:
            self.all_reduce = ops.AllReduce(group=group_name(replicas))

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        grads = pick(grads, self.indices)
        if self.count == 1:
            return grads
        mean = self.all_reduce(ops.concat(ops.HyperMap()(_flat, grads))) / self.count
        return ops.HyperMap()(ops.partial(_cut, mean), self.starts, self.sizes, self.shapes)


def broadcast(weights: Sequence[Parameter], layouts: Sequence[ShardLayout]) -> None:
    """Give every weight the value that it has on the first of its replicas."""
    for replicas, indices in by_replicas(layouts).items():
        if len(replicas) > 1:
            _Broadcast([weights[index] for index in indices], replicas)()


class _Broadcast(nn.Cell):
    def __init__(self, weights: list[Parameter], replicas: tuple[int, ...]) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ms.ParameterTuple(weights)
        self.first = rank() == replicas[0]
        self.all_reduce = ops.AllReduce(group=group_name(replicas))

    def construct(self) -> tuple[Tensor, ...]:
        return ops.HyperMap()(self.share, self.weights)

    def share(self, weight: Parameter) -> Tensor:
        # A sum with zeros works in any group, whichever way a back end numbers a group's root.
        value = weight.astype(ms.float32)
        value = self.all_reduce(value if self.first else ops.zeros_like(value))
        weight.copy_(value.astype(weight.dtype))
        return value.reshape(-1)[:1]


def _flat(value: Tensor) -> Tensor:
    return value.reshape(-1)


def _cut(flat: Tensor, start: int, size: int, shape: tuple[int, ...]) -> Tensor:
    return ops.slice(flat, (start,), (size,)).reshape(shape)
