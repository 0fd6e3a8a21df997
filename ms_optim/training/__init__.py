"""The compiled training step, loss scaling and freezing."""

from .freezing import freeze, unfreeze
from .loss_scale import LossScale
from .step import TrainStep

__all__ = ["LossScale", "TrainStep", "freeze", "unfreeze"]
