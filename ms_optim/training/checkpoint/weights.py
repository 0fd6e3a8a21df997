"""Taking a network's weights out of a checkpoint, with no network and no optimizer."""

from pathlib import Path
from typing import Any

import numpy as np

from ... import checks, files
from .layout import DATA_FILE, stored_type
from .reading import Saved
from .tensor_file import write_tensors

_SUFFIX = ".safetensors"


def load_weights(
    directory: files.PathLike,
    tag: str | int | None = None,
    *,
    strip_prefix: str = "",
    average: bool = False,
) -> dict[str, np.ndarray]:
    """The parameters and buffers of a checkpoint, the latest by default, by the network's names.

    Shards are joined, and bfloat16 comes as float32. One rank may call this alone.

    Args:
        strip_prefix: Taken off each name that starts with it, such as "net" of a loss wrapper.
        average: Take the moving average of the trained weights.
    """
    with Saved(directory, tag, alone=True) as saved:
        weights = _Weights(saved, strip_prefix, average)
        return {name: weights.read(name) for name in weights.tensors}


def export_weights(
    directory: files.PathLike,
    path: files.PathLike,
    tag: str | int | None = None,
    *,
    strip_prefix: str = "",
    average: bool = False,
) -> list[str]:
    """Write what `load_weights` gives to one safetensors file, and return the names in it.

    One tensor is in memory at a time. A file at `path` is replaced only by a complete one.
    """
    path = _check_path(path)
    with Saved(directory, tag, alone=True) as saved:
        weights = _Weights(saved, strip_prefix, average)
        with files.replacing(path) as file:
            # Hugging Face's loaders look for this mark.
            write_tensors(file, weights.tensors, weights.read, {"format": "pt"})
    return list(weights.tensors)


def _check_path(path: files.PathLike) -> Path:
    target = files.check_output(path)
    if target.suffix != _SUFFIX:
        raise ValueError(f"cannot write {str(path)!r}: loaders need the name to end in {_SUFFIX}")
    if DATA_FILE.fullmatch(target.resolve().name):
        raise ValueError(f"cannot write {str(path)!r}: it is a checkpoint's own file")
    return target


class _Weights:
    """Which of a checkpoint's tensors leave, under which names, and of which type and shape."""

    def __init__(self, saved: Saved, prefix: Any, average: Any) -> None:
        left_out = set(saved.facts.get("transient", ()))
        own = {
            key.partition("/")[2]: key
            for key in saved.tensors
            if key.startswith(("model/", "buffer/")) and key not in left_out
        }
        sources = dict(own)
        if checks.flag("average", average):
            averages = {name: key for name in own if (key := f"average/{name}") in saved.tensors}
            if not averages:
                raise ValueError(f"{saved} has no moving average: its run kept none")
            sources |= averages
        self._saved, self._keys = saved, {}
        self.tensors: dict[str, tuple[np.dtype, list[int]]] = {}
        for new, name in _renamed(list(own), prefix, saved).items():
            about = saved.tensors[own[name]]
            self.tensors[new] = stored_type(about["dtype"]), about["shape"]
            self._keys[new] = sources[name]
        saved.verify_whole(self._keys.values())

    def read(self, name: str) -> np.ndarray:
        return self._saved.read_whole(self._keys[name]).astype(self.tensors[name][0], copy=False)


def _renamed(names: list[str], prefix: Any, saved: Saved) -> dict[str, str]:
    """Each old name, by its new one."""
    if not isinstance(prefix, str):
        raise TypeError(f"strip_prefix must be a string, but got {prefix!r}")
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    if not any(name.startswith(prefix) for name in names):
        starts = list(dict.fromkeys(name.partition(".")[0] for name in names))
        raise ValueError(
            f"no name in {saved} starts with {prefix!r}; they start with {', '.join(starts[:8])}"
        )
    renamed: dict[str, str] = {}
    for name in names:
        if (other := renamed.setdefault(name.removeprefix(prefix), name)) != name:
            raise ValueError(f"without {prefix!r}, {other} and {name} would have the same name")
    return renamed
