"""Optimizer state one tier down."""

from .budget import Offload

__all__ = ["Offload"]
