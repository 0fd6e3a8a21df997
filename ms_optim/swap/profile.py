"""What each block costs: bytes from the step's graph, and times from its transfers."""

from collections import defaultdict
from statistics import median

import numpy as np

from .footprint import Footprint
from .policy import BlockProfile

# An Ascend's blocks are not timed. A blocking copy stalls it, so copies are given up first.
_RECOMPUTING_PER_COPY = 1e-3


def untimed(footprint: Footprint) -> list[BlockProfile]:
    """With costs that only rank the choices, in place of seconds."""
    return [
        BlockProfile(
            block.input,
            block.intermediate - block.indices,
            _RECOMPUTING_PER_COPY * (block.input + block.freed),
            block.input,
        )
        for block in footprint.blocks
    ]


def timed(footprint: Footprint, slots: np.ndarray) -> list[BlockProfile]:
    """With the times in one micro-batch's `Library.take_slots`."""
    blocks, _, arrived, resumed, moving = slots.T
    # A block computes until the next one's input arrives. Nothing marks the last one's end.
    seconds = np.maximum(arrived[1:] - resumed[:-1], 0)
    seconds = np.append(seconds, seconds[-1] if len(seconds) else 1e-3)[: len(slots)]
    sizes = [(block.input_bytes, block.inner_bytes) for block in untimed(footprint)]
    # Blocks of the same sizes share their median times, so that noise does not choose among them.
    alike = defaultdict(list)
    for number, size in enumerate(sizes):
        alike[size].append((seconds[blocks == number].sum(), moving[blocks == number].sum()))
    return [BlockProfile(*size, *map(median, zip(*alike[size]))) for size in sizes]
