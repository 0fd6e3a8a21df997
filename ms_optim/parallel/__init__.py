"""Shard layouts, who orthogonalises what, and the collectives between ranks."""

from .exchange import Exchange
from .groups import data_parallel, group_name, rank, shapes_are_global, world_size
from .layout import ShardLayout
from .planning import plan_layouts

__all__ = [
    "Exchange",
    "ShardLayout",
    "data_parallel",
    "group_name",
    "plan_layouts",
    "rank",
    "shapes_are_global",
    "world_size",
]
