"""Activation swap: a profile, a policy found from it, and the executor of that policy."""

from .config import SwapConfig, SwapRunningStage
from .manager import SwapManager

__all__ = ["SwapConfig", "SwapManager", "SwapRunningStage"]
