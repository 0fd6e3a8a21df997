"""The optimizers. Each plans its work when it is built, and a back end carries the plan out."""

from .adam import Adam
from .adamw import AdamW
from .lamb import Lamb
from .muon import Muon

__all__ = ["Adam", "AdamW", "Lamb", "Muon"]
