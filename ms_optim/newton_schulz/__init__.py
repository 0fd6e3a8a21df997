"""The Newton–Schulz iteration. `coefficients` can be imported without MindSpore."""

from typing import Any

__all__ = ["orthogonalize"]


def __getattr__(name: str) -> Any:
    if name == "orthogonalize":
        from .function import orthogonalize

        return orthogonalize
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
