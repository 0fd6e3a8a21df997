"""`load_state` under the module name that it was released with."""

from .mindformers.state import load_state

__all__ = ["load_state"]
