"""`client_state`: JSON, in which arrays and Tensors are references to the checkpoint's data."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor

from ..parallel import rank
from .layout import Item, stored_type
from .tensor_file import can_store

_PREFIX = "client/"
_REFERENCE = "ms_optim.array"
# Whether deeper JSON can be read again depends on how deep in the stack its reader is.
_DEPTH = 200


@dataclass(frozen=True)
class PerRank:
    """A state that each rank saves for itself. A rank that did not take part loads None."""

    value: Any


def encode(state: Any) -> tuple[Any, dict[str, Item]]:
    """The state as plain JSON, and the arrays that this refers to."""
    items: dict[str, Item] = {}
    owned = itertools.count()  # apart from the arrays, whose number may differ between ranks

    def refer(value: Any, inside: str = "") -> Any:
        """`inside` is the key of the `PerRank` that holds the value, if one does."""
        if isinstance(value, PerRank):
            key = f"{_PREFIX}own{next(owned)}"
            own = f"{key}.rank{rank()}"
            text = json.dumps(value.value, default=partial(refer, inside=own))
            _check_depth(json.loads(text))
            items[own] = Item(np.frombuffer(text.encode(), np.uint8), own=True)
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
        key = f"{inside}.{len(items)}" if inside else f"{_PREFIX}{len(items)}"
        items[key] = replace(item, own=bool(inside))
        return {_REFERENCE: key, "kind": kind}

    try:
        plain = json.loads(json.dumps(state, default=refer))
        _check_depth(plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"client_state must be a JSON value, which may hold arrays of numbers: {error}"
        ) from None
    return plain, items


def client_digest(state: Any) -> str:
    """Equal for two states that would be saved alike."""
    plain, items = encode(state)
    kinds = [(item.dtype, item.whole_shape) for item in items.values()]
    found = hashlib.sha256(json.dumps([plain, kinds]).encode())
    for item in items.values():
        found.update(item.values().reshape(-1).data)
    return found.hexdigest()


def decode(plain: Any, tensors: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> Any:
    """The state that `encode` was given, from a manifest's `tensors` and a way to read them."""

    def resolve(entry: dict[str, Any]) -> Any:
        key = entry.get(_REFERENCE)
        if isinstance(key, str) and entry.get("kind") == "rank":
            key += f".rank{rank()}"
            return json.loads(read(key).tobytes(), object_hook=resolve) if key in tensors else None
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
