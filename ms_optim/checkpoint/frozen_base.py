"""The frozen weights that a checkpoint leaves out, and the checksums that stand for them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from mindspore import Parameter

from ..parallel.agreement import together
from .layout import Item
from .reading import Saved

_CHUNK = 1 << 18  # elements that are widened at once


class FrozenBase:
    """All ranks call its methods together.

    Args:
        model: The network's parameters, by their keys in a checkpoint.
        changing: Those that an optimizer or a forward pass is known to write.
    """

    def __init__(self, model: Mapping[str, Item], changing: Iterable[Parameter]) -> None:
        self._model, self._changing = model, {id(param) for param in changing}

    def describe(self) -> dict[str, Any]:
        """For each frozen weight: its type, its shape, and the checksums that ranks have of it."""
        frozen = {key: item for key, item in self._model.items() if self._is_frozen(item.tensor)}
        return {
            key: {"dtype": frozen[key].dtype, "shape": frozen[key].whole_shape, "checksums": found}
            for key, found in _checksums(frozen).items()
        }

    def check(self, saved: Saved) -> None:
        """Refuse a checkpoint that left out other weights than the network has."""
        if not (frozen := saved.facts.get("frozen")):
            return
        together(lambda: self._check_fit(saved, frozen))
        found = _checksums({key: self._model[key] for key in frozen})
        if others := [key for key in frozen if not {*found[key]} <= {*frozen[key]["checksums"]}]:
            raise ValueError(
                f"{saved} is for another base model: {len(others)} of the {len(frozen)} frozen "
                f"parameters that it left out have other values here, first {_name(others[0])}; "
                "load the weights that the run started from, and then the checkpoint"
            )

    def _is_frozen(self, param: Any) -> bool:
        # One number without a gradient is more often a counter than a weight.
        return not param.requires_grad and id(param) not in self._changing and param.size > 1

    def _check_fit(self, saved: Saved, frozen: Mapping[str, Any]) -> None:
        for key, about in frozen.items():
            if (item := self._model.get(key)) is None:
                raise ValueError(f"{saved} is for another base model: this one has no {_name(key)}")
            if (item.dtype, item.whole_shape) != (about["dtype"], about["shape"]):
                raise ValueError(
                    f"{saved} is for another base model: {_name(key)} was {about['dtype']} of "
                    f"shape {tuple(about['shape'])}, and is {item.dtype} of shape "
                    f"{tuple(item.whole_shape)} here"
                )


def _name(key: str) -> str:
    return key.partition("/")[2]


def _checksums(items: Mapping[str, Item]) -> dict[str, list[str]]:
    """The distinct checksums of each whole tensor, of which every replica has a copy."""
    ranks = together(
        lambda: {
            key: (checksum(item.values(), item.start), item.layout.group[0] if item.layout else -1)
            for key, item in items.items()
        }
    )
    found = {}
    for key in items:
        wholes: dict[int, int] = {}
        for rank, (part, first) in enumerate(own[key] for own in ranks):
            replica = rank if first < 0 else first
            wholes[replica] = (wholes.get(replica, 0) + part) % 2**64
        found[key] = sorted({f"{whole:016x}" for whole in wholes.values()})
    return found


def checksum(shard: np.ndarray, start: Iterable[int]) -> int:
    """Σ bits · Π factor(axis, index) modulo 2⁶⁴, so the shards' checksums add up to the whole's."""
    bits = shard.view(f"u{shard.itemsize}").reshape(-1, shard.shape[-1])
    *others, last = (
        _factors(axis, first, size) for axis, (first, size) in enumerate(zip(start, shard.shape))
    )
    rows = max(_CHUNK // bits.shape[1], 1)
    total = np.concatenate([bits[n : n + rows] @ last for n in range(0, len(bits), rows)])
    for factors in reversed(others):
        total = total.reshape(-1, len(factors)) @ factors
    return int(total[0])


def _factors(axis: int, first: int, size: int) -> np.ndarray:
    """Odd, so that no change of one entry goes unseen, and scattered as by Vigna's SplitMix64."""
    x = np.arange(first + 1, first + size + 1, dtype=np.uint64) + np.uint64(axis << 48)
    x *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return (x ^ (x >> np.uint64(31))) | np.uint64(1)
