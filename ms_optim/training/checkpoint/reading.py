"""Reading a checkpoint, at any world size and shard layout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from ... import files
from ...parallel import rank, world_size
from ...parallel.agreement import together
from .layout import DATA_FILE, FORMAT, LATEST, MANIFEST, Item, digest, fingerprint, folder_of

_MANIFEST_BYTES = 256 << 20


class Saved:
    """A checkpoint whose manifest has been read and checked. All ranks open it together.

    Attributes:
        facts: The manifest.
        tensors: Its entry for each tensor, by key.
    """

    def __init__(self, directory: files.PathLike, tag: Any) -> None:
        together(lambda: self._open(directory, tag))

    def __str__(self) -> str:
        return f"the checkpoint {str(self.folder)!r}"

    def _open(self, directory: files.PathLike, tag: Any) -> None:
        if tag is None:
            if not (latest := Path(directory, LATEST)).is_file():
                raise FileNotFoundError(
                    f"no checkpoint in {str(directory)!r}: it has no {LATEST!r}"
                )
            tag = files.read_text(latest, "the file", 1 << 20).strip()
        self.folder = folder_of(directory, tag)
        if not (self.folder / MANIFEST).is_file():
            raise FileNotFoundError(f"{self} does not exist, or its save never finished")
        try:
            facts = json.loads(files.read_text(self.folder / MANIFEST, "the file", _MANIFEST_BYTES))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self} is truncated or corrupted: {MANIFEST}: {error}") from None
        version = facts.get("format") if isinstance(facts, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ValueError(
                f"{self} has the newer format version {version}, and this ms_optim reads up to "
                f"{FORMAT}; upgrade it"
            )
        if version != FORMAT or facts.get("sha256") != digest(facts):
            raise ValueError(f"{self} is corrupted: {MANIFEST} does not match its checksum")
        if not all(DATA_FILE.fullmatch(name) for name in facts["files"]):
            raise ValueError(f"{self} is corrupted: {MANIFEST} names a file that is not its own")
        self.facts, self.tensors = facts, facts["tensors"]

    def verify(self, items: Mapping[str, Item]) -> None:
        """Raise unless each of these items can be read: it is there, it fits, and it is intact."""
        needed = set()
        for key, item in items.items():
            about, (section, _, name) = self.tensors.get(key), key.partition("/")
            other = f"{self} is for another {'model' if section == 'model' else 'optimizer'}"
            if about is None:
                raise ValueError(f"{other}: it lacks {name}")
            if (about["shape"], about["dtype"]) != (item.whole_shape, item.dtype):
                raise ValueError(
                    f"{other}: {name} is {about['dtype']} of shape {tuple(about['shape'])} there, "
                    f"and {item.dtype} of shape {tuple(item.whole_shape)} here"
                )
            needed |= {part["file"] for part in self._parts(key, item, every_copy=True)}
        for name in sorted(needed):
            if name not in self.facts["files"] or not (self.folder / name).is_file():
                raise ValueError(f"{self} is corrupted: {name} is missing")
            found, expected = fingerprint(self.folder / name), self.facts["files"][name]
            if found["bytes"] < expected["bytes"]:
                raise ValueError(f"{self} is truncated: {name} has {found['bytes']} bytes")
            if found != expected:
                raise ValueError(f"{self} is corrupted: {name} does not match its checksum")

    def read(self, key: str, item: Item, combine: str = "first") -> np.ndarray:
        """This rank's shard. Of other ranks' own copies it takes the "first", "mean" or "max"."""
        shape, parts = tuple(item.tensor.shape), self._parts(key, item, combine != "first")
        if len(parts) == 1 and _is_exactly(parts[0], item):
            return self._load(key, parts[0])
        result = None
        for part in parts:
            values = self._load(key, part)
            result = np.zeros(shape, values.dtype) if result is None else result
            here, there = _overlap(part, item)
            copies = sum(other["start"] == part["start"] for other in parts)
            if copies == 1:
                result[here] = values[there]
            elif combine == "mean":
                result[here] += values[there] / copies
            else:  # of logits, which count only above 0
                result[here] = np.maximum(result[here], values[there])
        assert result is not None
        return result

    def _parts(self, key: str, item: Item, every_copy: bool) -> list[dict[str, Any]]:
        parts = self.tensors[key]["parts"]
        if item.own and self.facts["world_size"] == world_size():
            own = [part for part in parts if part["rank"] == rank() and _is_exactly(part, item)]
            if own:
                return own
        if not every_copy:
            parts = list({tuple(part["start"]): part for part in reversed(parts)}.values())
        touches = (all(s.start < s.stop for s in _overlap(part, item)[0]) for part in parts)
        return [part for part, touch in zip(parts, touches) if touch or _is_exactly(part, item)]

    def _load(self, key: str, part: dict[str, Any]) -> np.ndarray:
        with safe_open(self.folder / part["file"], "numpy") as file:
            return file.get_tensor(key)


def _is_exactly(part: dict[str, Any], item: Item) -> bool:
    return (part["start"], part["shape"]) == (item.start, list(item.tensor.shape))


def _overlap(part: dict[str, Any], item: Item) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a saved part and this rank's shard meet, as an index into each: the shard's first."""
    here, there = [], []
    for ours, size, theirs, length in zip(
        item.start, item.tensor.shape, part["start"], part["shape"]
    ):
        begin, end = max(ours, theirs), min(ours + size, theirs + length)
        here.append(slice(begin - ours, end - ours))
        there.append(slice(begin - theirs, end - theirs))
    return tuple(here), tuple(there)
