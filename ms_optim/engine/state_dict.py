"""Loading an optimizer's `state_dict`. A Cell's own loader takes dots in names for child Cells."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mindspore import Tensor, nn

from ..tensors import cast, overwrite
from .narrowing import warn_if_narrowed


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(cell: nn.Cell, saved: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    if not isinstance(saved, Mapping):
        raise TypeError(f"state_dict must be a dict of Tensors, but got {type(saved).__name__}")
    own = cell.state_dict()
    keys = IncompatibleKeys([k for k in own if k not in saved], [k for k in saved if k not in own])
    if strict and any(keys):
        raise RuntimeError(
            f"the state_dict lacks {keys.missing_keys[:5]}, and has the unexpected keys "
            f"{keys.unexpected_keys[:5]}"
        )
    pairs = {key: (target, saved[key]) for key, target in own.items() if key in saved}
    for key, (target, values) in pairs.items():
        if not isinstance(values, Tensor) or tuple(values.shape) != tuple(target.shape):
            found = getattr(values, "shape", type(values).__name__)
            raise RuntimeError(f"{key}: the state_dict has {found}, not a Tensor {target.shape}")
        warn_if_narrowed(target, values.dtype)
    for target, values in pairs.values():
        if values is not target:
            overwrite(target, cast(target.dtype, values))
    return keys
