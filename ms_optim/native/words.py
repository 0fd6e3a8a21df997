"""A plan encoded as an int64 array, which `csrc/plan.cpp` decodes."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

VERSION = 2
PRECISIONS = ("float32", "bfloat16", "mindformers", "int16")
NONE = -1  # in place of a tensor's index


def encode(*values: Any) -> np.ndarray:
    """Flatten nested tuples and lists. A list is preceded by its length; a float gives its bits."""
    return np.fromiter(_flatten((VERSION, *values)), np.int64)


def iteration(precision: str, steps: Sequence[tuple[float, float, float, bool]]) -> tuple[Any, ...]:
    """A Newton–Schulz iteration, from each step's a, b, c and whether a restart follows it."""
    return PRECISIONS.index(precision), list(steps)


def _flatten(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, list):
            yield len(value)
        if isinstance(value, list | tuple):
            yield from _flatten(value)
        elif isinstance(value, float):
            yield struct.unpack("q", struct.pack("d", value))[0]
        else:
            yield int(value)
