"""Which small parameters go through their rule as one tensor.

An operator on a LoRA matrix takes less time than its launch, so an update of many costs what their
number does. Stacked, each costs only its assignments.
"""

import math
from collections.abc import Hashable, Sequence

from .. import aclnn
from ..parallel import shapes_are_global
from .plan import Entry

_MOST_ELEMENTS = 1 << 16  # above this, the copies cost more than the launches
_FEWEST = 4


def find_stacks(entries: Sequence[Entry], settings: Sequence[Hashable | None]) -> list[list[int]]:
    """The positions of each stack's entries.

    Args:
        settings: What else the entries of a stack have in common; None keeps one out of them all.
    """
    # An Ascend's peak would grow by the joined copies, and auto-parallel would gather the shards.
    if aclnn.on_ascend() or shapes_are_global():
        return []
    alike: dict[Hashable, list[int]] = {}
    for position, (entry, setting) in enumerate(zip(entries, settings)):
        shape = entry.layout.local_shape
        small = len(shape) > 0 and 0 < math.prod(shape) <= _MOST_ELEMENTS
        if small and setting is not None and vars(type(entry.rule)).get("stackable"):
            scales = tuple(piece.scale for piece in entry.pieces)
            alike.setdefault((id(entry.rule), shape, scales, setting), []).append(position)
    return [positions for positions in alike.values() if len(positions) >= _FEWEST]
