"""`client_state`: JSON, in which arrays and Tensors are references to the checkpoint's data."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from ...parallel import rank
from .layout import Item, stored_type
from .tensor_file import can_store

_PREFIX = "client/"
_REFERENCE = "ms_optim.array"
# Whether deeper JSON can be read again depends on how deep in the stack its reader is.
_DEPTH = 200


@dataclass(frozen=True)
class PerRank:
    """Plain JSON that each rank saves for itself. A rank that did not take part loads None."""

    value: Any


def encode(state: Any) -> tuple[Any, dict[str, Item]]:
    """The state as plain JSON, and the arrays that this refers to."""
    items: dict[str, Item] = {}
    owned = itertools.count()  # apart from the arrays, whose number may differ between ranks

    def refer(value: Any) -> Any:
        if isinstance(value, PerRank):
            key, text = f"{_PREFIX}own{next(owned)}", json.dumps(value.value).encode()
            items[f"{key}.rank{rank()}"] = Item(np.frombuffer(text, np.uint8), own=True)
            return {_REFERENCE: key, "kind": "rank"}
        if isinstance(value, Tensor):
            kind, item = "tensor", Item(value)
        elif isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            item = Item(np.asarray(value, value.dtype.newbyteorder("=")))
        else:
            raise TypeError(f"it holds a {type(value).__name__}")
        if not can_store(value.dtype if kind != "tensor" else stored_type(item.dtype)):
            raise TypeError(f"it holds an array of type {item.dtype}")
        items[key := f"{_PREFIX}{len(items)}"] = item
        return {_REFERENCE: key, "kind": kind}

    try:
        plain = json.loads(json.dumps(state, default=refer))
        _check_depth(plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"client_state must be a JSON value, which may hold arrays of numbers: {error}"
        ) from None
    return plain, items


def decode(plain: Any, tensors: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> Any:
    """The state that `encode` was given, from a manifest's `tensors` and a way to read them."""

    def resolve(entry: dict[str, Any]) -> Any:
        key = entry.get(_REFERENCE)
        if isinstance(key, str) and entry.get("kind") == "rank":
            key += f".rank{rank()}"
            return json.loads(read(key).tobytes()) if key in tensors else None
        if not isinstance(key, str) or key not in tensors:
            return entry
        values = read(key)
        if entry["kind"] != "tensor":
            return values if entry["kind"] == "array" else values[()]
        widened = tensors[key]["dtype"] == "bfloat16"
        return Tensor(values).astype(ms.bfloat16) if widened else Tensor(values)

    return json.loads(json.dumps(plain), object_hook=resolve)


def _check_depth(plain: Any) -> None:
    level = [plain]
    for _ in range(_DEPTH):
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [value for values in nested for value in values]):
            return
    raise ValueError(f"it is nested more than {_DEPTH} levels deep")
