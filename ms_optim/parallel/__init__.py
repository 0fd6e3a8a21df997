"""Shard layouts, who orthogonalises what, and the collectives between ranks."""

from .exchange import Exchange
from .groups import data_parallel, group_name, on_cpu, rank, shapes_are_global, world_size
from .layout import Shard, ShardLayout
from .planning import plan_layouts

__all__ = [
    "Exchange",
    "Shard",
    "ShardLayout",
    "data_parallel",
    "group_name",
    "on_cpu",
    "plan_layouts",
    "rank",
    "shapes_are_global",
    "world_size",
]
