"""`Cell.to_float`, which has no public undo, and casts of outputs, for the length of a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

from mindspore import nn

from . import lookup
from .attributes import setting

_WITHOUT = "amp computes in float32"


def is_jitted(cell: nn.Cell) -> bool:
    """Whether `ms.jit` compiles its `construct`, also in PyNative."""
    return hasattr(cell.construct, "__wrapped_by_jit__")


class Casts:
    """Inside `applied()`, cells cast their inputs and parameters, and some their outputs.

    Args:
        flags: Cells, each with "fp16", "bf16" or "fp32", or None for no casts. Their children are
            not included.
        outputs: Cells, each with the function that its output goes through.
    """

    def __init__(
        self,
        flags: Sequence[tuple[nn.Cell, str | None]],
        outputs: Sequence[tuple[nn.Cell, Callable[[Any], Any]]],
    ) -> None:
        self._kinds = lookup("mindspore._c_expression:MixedPrecisionType", without=_WITHOUT)
        self._set = lookup(
            "mindspore._c_expression:Cell_.set_mixed_precision_type", without=_WITHOUT
        )
        works = self._kinds is not None and self._set is not None
        self._flags = [(cell, flag) for cell, flag in flags if flag and works]
        self._outputs = outputs if works else ()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for cell, flag in self._flags:
                undo.callback(self._unflag, cell, flag)
                cell.get_flags()[flag] = True
                kind = vars(cell)["mixed_precision_type"] = getattr(self._kinds, flag.upper())
                self._set(cell, kind)
            # Not by a forward hook, which a graph leaves out for the Cells in a container.
            for cell, cast in self._outputs:
                if "amp_cast" not in vars(cell):  # blocks may be nested
                    values = {"amp_construct": cell.construct, "amp_cast": cast}
                    method = MethodType(_then_cast, cell)
                    undo.enter_context(setting(cell, construct=method, **values))
            yield

    def _unflag(self, cell: nn.Cell, flag: str) -> None:
        cell.get_flags().pop(flag, None)
        vars(cell)["mixed_precision_type"] = None
        self._set(cell, self._kinds.NOTSET)


def _then_cast(self: nn.Cell, *inputs: Any, **named: Any) -> Any:
    return self.amp_cast(self.amp_construct(*inputs, **named))
