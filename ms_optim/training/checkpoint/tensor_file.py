"""Writing a safetensors file one tensor at a time.

The safetensors library wants all tensors at once, and its `save_file` goes through a temporary file
of its own, which ignores the umask and outlives a kill.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

_KINDS = {"f": "F", "i": "I", "u": "U", "c": "C"}
_ALIGNMENT = 8


def can_store(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or (dtype.kind in _KINDS and dtype.itemsize <= 8)


def write_tensors(
    file: BinaryIO,
    tensors: Mapping[str, tuple[np.dtype, Sequence[int]]],
    values: Callable[[str], np.ndarray],
    metadata: Mapping[str, str] | None = None,
) -> dict[str, int]:
    """Write `values(name)` for each name, of its type and shape. Returns the size and CRC-32."""
    # With the widest type first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name][0].itemsize)
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        dtype, shape = tensors[name]
        if not can_store(dtype):
            raise TypeError(f"{name} is of type {dtype}, which safetensors cannot hold")
        code = "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}"
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    head = len(text).to_bytes(8, "little") + text
    file.write(head)
    checksum = zlib.crc32(head)
    for name in names:
        dtype, shape = tensors[name]
        array = np.ascontiguousarray(values(name), dtype.newbyteorder("<"))
        data = array.reshape(math.prod(shape)).view(np.uint8).data
        file.write(data)
        checksum = zlib.crc32(data, checksum)
        del array, data  # before the next one is read
    return {"bytes": len(head) + end, "crc32": checksum}
