"""Float16 or bfloat16 compute with float32 weights, for the length of one call."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import Tensor, mint, nn, ops

from .._mindspore.casts import Casts, is_jitted
from .float32 import asks_for_float32, has_weights, reads_fine_constants

NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm),
    *(mint.nn.BatchNorm1d, mint.nn.BatchNorm2d, mint.nn.BatchNorm3d, mint.nn.SyncBatchNorm),
    *(mint.nn.GroupNorm, mint.nn.LayerNorm),
)
_PASSED_OVER = nn.WithLossCell, nn.CellList, nn.CellDict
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


def half_precision(network: nn.Cell, amp: str | None) -> "HalfPrecision | None":
    """What `network.to_float(amp)` does, but undone after each call. None for float32.

    Normalisations compute in float32 and return the half type. Losses compute and return float32.
    What a Cell computes in float32 on purpose stays so.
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
    return HalfPrecision(network, amp)


class HalfPrecision:
    """The casts of one network, for either of MindSpore's modes."""

    def __init__(self, network: nn.Cell, amp: str) -> None:
        self._network, self._half = network, _HALVES[amp]
        self._casts: dict[bool, Casts] = {}

    def applied(self) -> AbstractContextManager[None]:
        compiled = ms.get_context("mode") == ms.GRAPH_MODE
        if compiled not in self._casts:
            plan = _Plan(self._half)
            plan.visit(self._network, self._half.flag, None, compiled)
            self._casts[compiled] = Casts(list(plan.flags.values()), list(plan.outputs.values()))
        return self._casts[compiled].applied()


class _Plan:
    """Each Cell's flag, and the casts of outputs where the flag changes.

    In PyNative a flag casts the inputs of each operator, so the types always match. In a graph it
    casts only the Cell's inputs and the tensors that it reads from attributes.
    """

    def __init__(self, half: "_Half") -> None:
        self.half = half
        self.flags: dict[int, tuple[nn.Cell, str | None]] = {}
        self.outputs: dict[int, tuple[nn.Cell, Callable[[Any], Any]]] = {}

    def visit(self, cell: nn.Cell, flag: str, caller: str | None, compiled: bool) -> None:
        """`flag` is what the Cell inherits, and `caller` the flag of the code that calls it."""
        if id(cell) in self.flags:
            return
        compiled, own = compiled or is_jitted(cell), caller
        # A WithLossCell is passed over so that labels reach the loss unrounded.
        if cell.mixed_precision_type is None and not isinstance(cell, _PASSED_OVER):
            if flag == "fp32" or _is_loss(cell):
                flag = own = "fp32"
            elif isinstance(cell, NORMS):
                flag = own = "fp32"
                if not (compiled and caller == "fp32"):
                    self.outputs[id(cell)] = cell, self.half.cast
            else:
                own = self._own_flag(cell, compiled)
                if compiled and caller and (own == "fp32") != (caller == "fp32"):
                    self.outputs[id(cell)] = (
                        cell,
                        _to_float32 if caller == "fp32" else self.half.cast,
                    )
            self.flags[id(cell)] = cell, own
        for child in cell.cells():
            self.visit(child, flag, own, compiled)

    def _own_flag(self, cell: nn.Cell, compiled: bool) -> str | None:
        if not asks_for_float32(cell):
            return self.half.flag
        if not compiled:
            return "fp32"
        if not reads_fine_constants(cell, self.half.bits):
            return self.half.flag  # a graph leaves its casts alone
        # Without a flag its own casts decide, but then float32 weights could meet half inputs.
        return "fp32" if has_weights(cell) else None


def has_bfloat16_products() -> bool:
    return bool(ms.get_context("device_target") != "CPU")


def _is_loss(cell: nn.Cell) -> bool:
    stock = type(cell).__module__.startswith("mindspore.mint")
    return isinstance(cell, nn.LossBase) or (stock and type(cell).__name__.endswith("Loss"))


def _cast(value: Any, source: Any, target: Any) -> Any:
    """Graph code: cast the tensors in a Cell's output, but for a loss, which has no axes."""
    if not ops.isconstant(isinstance(value, Tensor)):  # an object that the graph leaves to Python
        return value
    if isinstance(value, (tuple, list)):
        items = [_cast(item, source, target) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _cast(item, source, target) for key, item in value.items()}
    if isinstance(value, Tensor) and value.dtype in source and value.ndim:
        return value.astype(target)
    return value


def _to_float32(output: Any) -> Any:
    return _cast(output, (ms.float16, ms.bfloat16), ms.float32)


def _to_float16(output: Any) -> Any:
    return _cast(output, (ms.float32,), ms.float16)


def _to_bfloat16(output: Any) -> Any:
    return _cast(output, (ms.float32,), ms.bfloat16)


class _Half(NamedTuple):
    flag: str
    bits: int  # of the mantissa
    cast: Callable[[Any], Any]


_HALVES = {"float16": _Half("fp16", 10, _to_float16), "bfloat16": _Half("bf16", 7, _to_bfloat16)}
