"""What the ranks that hold the same shard do together."""

import itertools
import math
from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from ..engine.adapter import Adapter
from ..engine.arguments import FLOATS
from ..model.routing import MAX_LOGITS
from ..parallel import ShardLayout, group_name
from ..parallel.collectives import from_first
from ..tuples import pick


def _by_replicas(layouts: Sequence[ShardLayout]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Group the parameters' indices by the ranks that hold them, in the same order on all ranks."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, layout in enumerate(layouts):
        groups.setdefault(layout.replicas, []).append(index)
    return {replicas: tuple(indices) for replicas, indices in groups.items()}


class Average(nn.Cell):
    """Averages each float32 gradient over its replicas, in one AllReduce per set of replicas."""

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        super().__init__(auto_prefix=False)
        groups = _by_replicas(layouts)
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
        self.starts = tuple(itertools.accumulate(self.sizes[:-1], initial=0))
        if self.count > 1:
            self.all_reduce = ops.AllReduce(group=group_name(replicas))

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        grads = pick(grads, self.indices)
        if self.count == 1:
            return grads
        mean = self.all_reduce(ops.concat(ops.HyperMap()(_flat, grads))) / self.count
        return ops.HyperMap()(ops.partial(_cut, mean), self.starts, self.sizes, self.shapes)


def replicated(network: nn.Cell, optimizer: Adapter) -> tuple[list[Parameter], list[ShardLayout]]:
    """The parameters, frozen ones included, that are known to have replicas, and their layouts."""
    params, layouts = list(optimizer.weights), list(optimizer.layouts)
    declared, trained = optimizer.declared_layouts, set(map(id, params))
    # In a sharded model, a frozen parameter whose layout nobody declared may be a shard.
    sharded = any(layout.sharded for layout in (*layouts, *declared.values()))
    for param in network.get_parameters():
        if id(param) in trained or param.dtype not in FLOATS or MAX_LOGITS in param.name:
            continue
        if param.name in declared or not sharded:
            params.append(param)
            layouts.append(declared.get(param.name) or ShardLayout.whole(param.shape))
    return params, layouts


def broadcast(weights: Sequence[Parameter], layouts: Sequence[ShardLayout]) -> None:
    """Give every weight the value that it has on the first of its replicas."""
    for weight, layout in zip(weights, layouts):
        if len(layout.replicas) > 1:
            value = weight.init_data().astype(ms.float32).asnumpy()
            weight.set_data(Tensor(from_first(value, layout.replicas)))


def _flat(value: Tensor) -> Tensor:
    return value.reshape(-1)


def _cut(flat: Tensor, start: int, size: int, shape: tuple[int, ...]) -> Tensor:
    return ops.slice(flat, (start,), (size,)).reshape(shape)
