"""Checkpoints on disk. docs/checkpoints.md describes the format, and how processes share one."""

from .client import PerRank, client_digest
from .directory import delete
from .layout import LATEST, Item
from .reading import Saved
from .weights import export_weights, load_weights
from .writing import save

__all__ = [
    "LATEST",
    "Item",
    "PerRank",
    "Saved",
    "client_digest",
    "delete",
    "export_weights",
    "load_weights",
    "save",
]
