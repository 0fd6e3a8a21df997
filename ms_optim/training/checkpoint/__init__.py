"""Checkpoints on disk. docs/checkpoints.md describes the format."""

from .layout import LATEST, Item
from .reading import Saved
from .writing import delete, save

__all__ = ["LATEST", "Item", "Saved", "delete", "save"]
