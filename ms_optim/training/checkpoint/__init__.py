"""Checkpoints on disk. docs/checkpoints.md describes the format."""

from .layout import Item
from .reading import Saved
from .writing import save

__all__ = ["Item", "Saved", "save"]
