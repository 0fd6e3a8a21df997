"""The end of an update with `shard_state`: each weight goes from its keeper to its replicas."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops

from ..parallel import on_cpu
from ..parallel.exchange import Share
from ..parallel.owners import in_buckets
from ..tensors import cast, store
from ..tuples import each
from .plan import Entry
from .state import State


def plan_broadcasts(
    entries: Sequence[Entry], state: State, bucket_size: int
) -> tuple["WeightBroadcast", ...]:
    """The buckets, in an order that all ranks agree on."""
    routes: dict[tuple[int, int, str], list[Entry]] = {}
    for entry in entries:
        if entry.keepers is not None and entry.size:
            key = entry.layout.shards, entry.keepers.start, str(entry.dtype)
            routes.setdefault(key, []).append(entry)
    return tuple(
        WeightBroadcast([own[n] for n in bucket], state)
        for _, own in sorted(routes.items())
        for bucket in in_buckets([entry.layout.local_shape for entry in own], bucket_size)
    )


@ms.jit_class
class WeightBroadcast:
    """One bucket of weights, in their own type. A CPU's collectives take only float32."""

    def __init__(self, entries: Sequence[Entry], state: State) -> None:
        first: Any = entries[0]
        replicas = first.layout.replicas
        (root,) = (rank for rank in replicas if rank in first.keepers)
        self.on_cpu = on_cpu()
        self.dtype = ms.float32 if self.on_cpu else first.dtype
        self.weights = tuple(state.weights[entry.index] for entry in entries)
        # A CPU cannot read a bfloat16 weight again after writing it. Its master rounds to the same.
        sources = state.masters if self.on_cpu else state.weights
        self.sources = tuple(sources[entry.index] for entry in entries)
        self.share = Share([e.layout.local_shape for e in entries], replicas, root, self.dtype)

    def __call__(self, zero: Tensor) -> Tensor:
        weights, zero = self.share(each(ops.partial(cast, self.dtype), self.sources), zero)
        # The root writes too: the compiler would drop a collective whose result it does not use.
        return ops.depend(zero, each(ops.partial(store, self.on_cpu), self.weights, weights))
