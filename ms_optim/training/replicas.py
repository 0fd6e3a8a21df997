"""What the ranks that hold the same shard do together."""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from ..engine.adapter import Adapter
from ..engine.arguments import FLOATS
from ..model.routing import MAX_LOGITS
from ..parallel import ShardLayout, group_name
from ..parallel.collectives import from_first
from ..parallel.owners import in_buckets
from ..tensors import parts_of, widen
from ..tuples import each, pick

_BUCKET_SIZE = 1 << 23


class Average(nn.Cell):
    """Averages each gradient over its replicas, in float32, with one AllReduce for a bucket."""

    def __init__(self, layouts: Sequence[ShardLayout]) -> None:
        super().__init__(auto_prefix=False)
        by_replicas: dict[tuple[int, ...], list[int]] = {}
        for index, layout in enumerate(layouts):
            by_replicas.setdefault(layout.replicas, []).append(index)
        buckets = []
        for replicas, indices in by_replicas.items():
            total = ops.AllReduce(group=group_name(replicas)) if len(replicas) > 1 else None
            for bucket in in_buckets([layouts[i].local_shape for i in indices], _BUCKET_SIZE):
                buckets.append((total, len(replicas), tuple(indices[i] for i in bucket)))
        self.buckets = tuple(buckets)
        order = [index for indices in by_replicas.values() for index in indices]
        self.places = tuple(sorted(range(len(order)), key=order.__getitem__))

    def construct(self, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        means: tuple[Tensor, ...] = ()
        latest: tuple[Tensor, ...] = ()
        for total, count, indices in self.buckets:
            own = pick(grads, indices)
            # Collectives must start in one order on every rank, and temporaries must not pile up.
            if latest:
                own = each(ops.partial(_after, latest), own)
            latest = each(widen, own) if count == 1 else _mean(total, count, own)
            means = means + latest
        return pick(means, self.places)


def _mean(total: ops.AllReduce, count: int, grads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if len(grads) == 1:
        return (total(widen(grads[0])) / count,)
    mean = total(ops.concat(each(_as_row, grads), 1)) / count
    return each(_shaped_as, grads, parts_of(mean, each(ops.size, grads)))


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


def _after(done: tuple[Tensor, ...], grad: Tensor) -> Tensor:
    return ops.depend(grad, done)


def _as_row(grad: Tensor) -> Tensor:
    return widen(grad).reshape(1, -1)


def _shaped_as(grad: Tensor, row: Tensor) -> Tensor:
    return row.reshape(grad.shape)
