"""Float16 compute with float32 weights, for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint, nn
from mindspore._c_expression import Cell_, MixedPrecisionType

NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm, nn.LayerNorm),
    *(mint.nn.BatchNorm1d, mint.nn.BatchNorm2d, mint.nn.BatchNorm3d, mint.nn.SyncBatchNorm),
    *(mint.nn.GroupNorm, mint.nn.LayerNorm),
)
_HOOK = -1  # MindSpore numbers the user's hooks from 0


class HalfPrecision:
    """What `network.to_float(float16)` does, but undone after each call.

    Normalisations compute in float32 and return float16. Losses compute and return float32.
    A cell on which the user has called `to_float` stays as it is. MindSpore has no public way to
    undo `to_float`, so this is the one place that touches a Cell's private flags.
    """

    def __init__(self, network: nn.Cell) -> None:
        self._cells: dict[int, tuple[nn.Cell, str]] = {}
        self._norms: list[nn.Cell] = []
        self._visit(network, "fp16")

    def _visit(self, cell: nn.Cell, flag: str) -> None:
        if id(cell) in self._cells:
            return
        # A WithLossCell is passed over so that labels reach the loss unrounded.
        if cell.mixed_precision_type is None and not isinstance(cell, nn.WithLossCell):
            if flag == "fp16" and isinstance(cell, NORMS):
                self._norms.append(cell)
            if isinstance(cell, NORMS) or _is_loss(cell):
                flag = "fp32"
            self._cells[id(cell)] = cell, flag
        for child in cell.cells():
            self._visit(child, flag)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Whatever runs or is compiled inside this block computes in float16."""
        try:
            for cell, flag in self._cells.values():
                cell.get_flags()[flag] = True
                kind = MixedPrecisionType.FP16 if flag == "fp16" else MixedPrecisionType.FP32
                vars(cell)["mixed_precision_type"] = kind
                Cell_.set_mixed_precision_type(cell, kind)
            for norm in self._norms:
                # register_forward_hook would make every graph of the process compile again.
                norm._forward_hook[_HOOK] = _to_half
            yield
        finally:
            for cell, flag in self._cells.values():
                cell.get_flags().pop(flag, None)
                vars(cell)["mixed_precision_type"] = None
                Cell_.set_mixed_precision_type(cell, MixedPrecisionType.NOTSET)
            for norm in self._norms:
                norm._forward_hook.pop(_HOOK, None)


def wants_half(amp: Any) -> bool:
    """Check TrainStep's `amp` argument."""
    if amp is None or isinstance(amp, bool):
        return bool(amp)
    if not isinstance(amp, str | ms.Type):
        raise TypeError(f"amp must be 'float16' or None, but got {amp!r}")
    if str(amp).lower() not in ("float16", "fp16"):
        raise ValueError(f"amp must be 'float16' or None, but got {amp!r}")
    return True


def _is_loss(cell: nn.Cell) -> bool:
    stock = type(cell).__module__.startswith("mindspore.mint")
    return isinstance(cell, nn.LossBase) or (stock and type(cell).__name__.endswith("Loss"))


def _to_half(cell: nn.Cell, inputs: Any, output: Tensor) -> Tensor:
    return output.astype(ms.float16)
