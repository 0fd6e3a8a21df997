"""Building optimizers, schedules and steps from JSON."""

from .deepspeed import from_config

__all__ = ["from_config"]
