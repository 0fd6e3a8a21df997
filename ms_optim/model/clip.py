"""QK-clip (Kimi K2) for declared attention layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from mindspore import ParameterTuple, Tensor, nn, ops

from .. import aclnn
from ..parallel import ShardLayout, groups, shapes_are_global
from ..parallel.collectives import AllGather
from ..parallel.local import Anchor, LocalView
from ..tuples import each, pick
from .attention import Rows


@dataclass(frozen=True)
class Layer:
    """One attention layer: its heads, its recorder, and its weights and biases by name."""

    heads: int
    recorder: Any  # a MaxLogits, or None
    rows: Mapping[str, Rows]


class HeadScales(nn.Cell):
    """`scales(threshold, names, weights)` gives the clipped weights, and resets the recorders.

    γ is threshold/S for a head whose largest logit S is above the threshold, and otherwise 1. Each
    output looks its factor up in one table of 1, √γ and γ for all heads.
    """

    def __init__(
        self, layers: Sequence[Layer], layouts: Mapping[str, ShardLayout], tp: int
    ) -> None:
        super().__init__(auto_prefix=False)
        self.running = ParameterTuple(layer.recorder.max_logits_val for layer in layers)
        self.latest = ParameterTuple(layer.recorder.latest for layer in layers)
        *starts, width = accumulate((layer.recorder.heads for layer in layers), initial=0)
        ranks = range(1) if shapes_are_global() else groups.stage_ranks()
        # CPU has no AllReduce max.
        self.gather = AllGather(ranks) if len(ranks) > 1 else None
        self.parts = min(tp, len(ranks))
        self.own = tuple(start + groups.rank() % self.parts * width for start in starts)
        lookups, views = [], []
        for layer, start in zip(layers, starts):
            for name, rows in layer.rows.items():
                part, head = np.divmod(rows.heads, layer.recorder.heads)
                places = rows.powers * self.parts * width + part * width + start + head
                layout, shape = layouts[name], [1] * len(layouts[name].local_shape)
                shape[rows.axis] = -1
                own = places[layout.slices[rows.axis]].astype(np.int32).reshape(shape)
                lookups.append(Tensor(own))
                views.append(LocalView([name], [layout]))
        self.lookups, self.views, self.anchor = tuple(lookups), tuple(views), Anchor()
        self.names = tuple(name for layer in layers for name in layer.rows)

    def construct(self, threshold: Tensor, names: tuple[str, ...], weights: Any) -> Any:
        table, places = self.table(threshold, weights[0].value()), _places(self.names, names)
        own = pick(self.lookups, places), pick(self.views, places)
        return each(ops.partial(_scaled, table), weights, *own)

    def table(self, threshold: Tensor, after: Any) -> Tensor:
        largest = self.anchor(ops.concat(self.running))
        if self.gather is not None:
            by_rank = self.gather(largest, after).reshape(-1, self.parts * largest.shape[0])
            largest = ops.amax(by_rank, 0)
        each(ops.partial(_reset, largest), self.own, self.running, self.latest)
        ones = ops.ones_like(largest)
        above = ops.logical_and(largest > threshold, ops.isfinite(largest))
        gamma = ops.select(above, threshold / ops.select(above, largest, ones), ones)
        return ops.concat((ones, ops.sqrt(gamma), gamma))


@ops.constexpr(reuse_result=False)
def _places(known: tuple[str, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(map(known.index, names))


def _scaled(table: Tensor, weight: Tensor, lookup: Tensor, view: Any) -> Tensor:
    (shard,) = view.local(table, (weight,))
    return view.whole(table, (shard * aclnn.take(table, lookup),))[0]


def _reset(largest: Tensor, start: int, running: Any, latest: Any) -> Tensor:
    seen = aclnn.narrow(largest, 0, start, running.shape[0])
    aclnn.assign(latest, seen)
    return aclnn.assign(running, ops.depend(ops.zeros_like(seen), seen))
