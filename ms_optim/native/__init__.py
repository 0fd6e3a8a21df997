"""The C++ kernels for CPU, and their loading. Only `kernel` imports MindSpore."""

from .library import INSTRUCTIONS, Library, Unavailable, load

__all__ = ["INSTRUCTIONS", "Library", "Unavailable", "load"]
