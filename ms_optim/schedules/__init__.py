"""Rate schedules.

Each is called with an update's index k, from 0, as an int32 Tensor. They are graph code without
branches on k, so a changing rate never compiles anything again. Each has an attribute `peak`, the
rate that it is built around.
"""

from .deepspeed import OneCycle, WarmupCosineLR, WarmupDecayLR, WarmupLR
from .pytorch import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    StepLR,
    WithWarmup,
)
from .stable_decay import WarmupStableDecayLR

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycle",
    "StepLR",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "WarmupStableDecayLR",
    "WithWarmup",
]
