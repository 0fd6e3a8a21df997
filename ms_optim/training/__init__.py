"""The compiled training step, loss scaling, checkpoints and DeepSpeed configs."""

from .loss_scale import LossScale
from .step import TrainStep

__all__ = ["LossScale", "TrainStep"]
