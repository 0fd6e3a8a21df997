"""What writing and reading agree on: names, tags, checksums and the manifest."""

import hashlib
import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from ...files import PathLike
from ...parallel import ShardLayout

FORMAT = 1
LATEST, MANIFEST = "latest", "manifest.json"
DATA_FILE = re.compile(r"[0-9a-f]{16}-rank\d+-\d+\.safetensors")


@dataclass(frozen=True)
class Item:
    """One tensor of a checkpoint.

    Attributes:
        layout: How it is sharded; None if it is whole.
        own: Whether replicas may differ, so that each rank saves its own.
    """

    tensor: Tensor
    layout: ShardLayout | None = None
    own: bool = False

    @property
    def whole_shape(self) -> list[int]:
        return list(self.layout.whole_shape if self.layout else self.tensor.shape)

    @property
    def start(self) -> list[int]:
        return [s.start for s in self.layout.slices] if self.layout else [0] * len(self.whole_shape)

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype).lower()

    def values(self) -> np.ndarray:
        """Without a copy where that can be. NumPy has no bfloat16, so that is widened."""
        tensor = self.tensor.init_data() if self.tensor.has_init else self.tensor
        values = (tensor.astype(ms.float32) if tensor.dtype == ms.bfloat16 else tensor).asnumpy()
        return np.asarray(values, order="C")


def folder_of(directory: PathLike, tag: Any) -> Path:
    """`directory/tag`, if the tag is a plain name that leads nowhere else."""
    if isinstance(tag, bool) or not isinstance(tag, str | int):
        raise TypeError(f"tag must be a string or a whole number, but got {tag!r}")
    name = str(tag)
    plain = name.isprintable() and name == name.strip() and not set(name) & set("/\\")
    if not plain or name in ("", ".", "..", LATEST):
        raise ValueError(f"tag must be a plain folder name other than {LATEST!r}, but got {tag!r}")
    folder = Path(directory, name)
    if Path(os.path.realpath(folder)).parent != Path(os.path.realpath(directory)):
        raise ValueError(f"tag {name!r} is a link that leads outside {str(directory)!r}")
    return folder


def fingerprint(path: Path) -> dict[str, int]:
    """A file's size and CRC-32."""
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def digest(manifest: dict[str, Any]) -> str:
    """The SHA-256 of all that a manifest says, but for this digest itself."""
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
