"""Float16 or bfloat16 compute with float32 weights, for the length of one call."""

import warnings
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn

from .._mindspore.casts import Casts

NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm),
    *(mint.nn.BatchNorm1d, mint.nn.BatchNorm2d, mint.nn.BatchNorm3d, mint.nn.SyncBatchNorm),
    *(mint.nn.GroupNorm, mint.nn.LayerNorm),
)
_NAMES = {"float16": "float16", "fp16": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}


def check_amp(amp: Any) -> str | None:
    """TrainStep's `amp` argument as "float16", "bfloat16" or None."""
    if amp is None or isinstance(amp, bool):
        return "float16" if amp else None
    message = f"amp must be 'float16', 'bfloat16' or None, but got {amp!r}"
    if not isinstance(amp, str | ms.Type):
        raise TypeError(message)
    if str(amp).lower() not in _NAMES:
        raise ValueError(message)
    return _NAMES[str(amp).lower()]


def half_precision(network: nn.Cell, amp: str | None) -> Casts | None:
    """What `network.to_float(amp)` does, but undone after each call. None for float32.

    Normalisations compute in float32 and return the half type. Losses compute and return float32.
    A cell on which the user has called `to_float` stays as it is.
    """
    if amp is None:
        return None
    if amp == "bfloat16" and not has_bfloat16_products():
        warnings.warn(
            "MindSpore has no bfloat16 matrix product on CPU, so amp='bfloat16' computes in "
            "float32 here",
            stacklevel=3,
        )
        return None
    half, hook = ("fp16", _to_float16) if amp == "float16" else ("bf16", _to_bfloat16)
    flags: dict[int, tuple[nn.Cell, str]] = {}
    norms: list[nn.Cell] = []

    def visit(cell: nn.Cell, flag: str) -> None:
        if id(cell) in flags:
            return
        # A WithLossCell is passed over so that labels reach the loss unrounded.
        if cell.mixed_precision_type is None and not isinstance(cell, nn.WithLossCell):
            if flag == half and isinstance(cell, NORMS):
                norms.append(cell)
            if isinstance(cell, NORMS) or _is_loss(cell):
                flag = "fp32"
            flags[id(cell)] = cell, flag
        for child in cell.cells():
            visit(child, flag)

    visit(network, half)
    return Casts(list(flags.values()), norms, hook)


def has_bfloat16_products() -> bool:
    return bool(ms.get_context("device_target") != "CPU")


def _is_loss(cell: nn.Cell) -> bool:
    stock = type(cell).__module__.startswith("mindspore.mint")
    return isinstance(cell, nn.LossBase) or (stock and type(cell).__name__.endswith("Loss"))


def _to_float16(cell: nn.Cell, inputs: Any, output: Tensor) -> Tensor:
    return output.astype(ms.float16)


def _to_bfloat16(cell: nn.Cell, inputs: Any, output: Tensor) -> Tensor:
    return output.astype(ms.bfloat16)
