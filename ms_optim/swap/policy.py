"""Choosing what to do with each block. Plain arithmetic on a profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

KEEP, RECOMPUTE, SWAP = "keep", "recompute", "swap"
_CHOICES = (SWAP, RECOMPUTE, KEEP)
_UNITS = 2000  # the resolution of the search
_NOTICEABLE = 1 << 20


@dataclass(frozen=True)
class BlockProfile:
    """What one block costs in one micro-batch.

    Attributes:
        input_bytes: Its input, which swapping moves and recomputing keeps.
        inner_bytes: What its backward pass needs besides, less what recomputing it takes.
            Infinite if that is not known.
        compute_seconds: Its forward pass.
        transfer_seconds: Writing its input and reading it back.
    """

    input_bytes: float
    inner_bytes: float
    compute_seconds: float
    transfer_seconds: float

    @property
    def leanest(self) -> str:
        """Swapping, unless recomputing the block takes more memory than it frees."""
        return KEEP if self.input_bytes + self.inner_bytes < -_NOTICEABLE else SWAP

    def held(self, choice: str, slack: float = 1) -> float:
        """The bytes that a choice holds beyond the leanest. `slack` multiplies a kept block's."""
        kept = slack * max(self.input_bytes + self.inner_bytes, 0)
        return {SWAP: 0, RECOMPUTE: self.input_bytes, KEEP: kept}[choice]

    def saved_seconds(self, choice: str) -> float:
        """The time that a choice takes less than the leanest."""
        kept = self.transfer_seconds + self.compute_seconds
        return {SWAP: 0, RECOMPUTE: self.transfer_seconds, KEEP: kept}[choice]


def search(blocks: Sequence[BlockProfile], room: float, slack: float = 1) -> tuple[str, ...]:
    """The quickest choices that hold at most `room` bytes beyond the leanest: a knapsack."""
    if room <= 0:
        return tuple(block.leanest for block in blocks)
    best, picks, sizes = np.zeros(_UNITS + 1), [], []
    for block in blocks:
        units = [min(block.held(choice, slack) / room * _UNITS, _UNITS + 1) for choice in _CHOICES]
        sizes.append([math.ceil(amount) for amount in units])
        options = np.full((len(_CHOICES), _UNITS + 1), -np.inf)
        for row, size, choice in zip(options, sizes[-1], _CHOICES):
            row[size:] = best[: _UNITS + 1 - size] + block.saved_seconds(choice)
        # On a tie the later block keeps more: its activations are the first to be freed.
        picks.append(len(_CHOICES) - 1 - (options[::-1] >= options.max(0) - 1e-9).argmax(0))
        best = options.max(0)
    choices, left = [], _UNITS
    for pick, held in zip(reversed(picks), reversed(sizes)):
        choices.append(_CHOICES[pick[left]])
        left -= held[pick[left]]
    return tuple(reversed(choices))
