"""`Cell.to_float` and a forward hook, for the length of a block. Neither has a public undo."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mindspore import nn

from . import lookup, warn_of_missing

_HOOK = -1  # MindSpore numbers the user's hooks from 0
_WITHOUT = "amp computes in float32"


class Casts:
    """Inside `applied()`, cells cast their inputs and parameters, and others have a hook.

    Args:
        flags: Cells, each with "fp16", "bf16" or "fp32". Their children are not included.
        hooked: Cells whose output goes through `hook(cell, inputs, output)`.
    """

    def __init__(
        self,
        flags: Sequence[tuple[nn.Cell, str]],
        hooked: Sequence[nn.Cell],
        hook: Callable[..., Any],
    ) -> None:
        self._kinds = lookup("mindspore._c_expression:MixedPrecisionType", without=_WITHOUT)
        self._set = lookup(
            "mindspore._c_expression:Cell_.set_mixed_precision_type", without=_WITHOUT
        )
        has_hooks = all(hasattr(cell, "_forward_hook") for cell in hooked)
        if not has_hooks:
            warn_of_missing("Cell._forward_hook", _WITHOUT)
        works = has_hooks and self._kinds is not None and self._set is not None
        self._flags, self._hooked = (flags, hooked) if works else ((), ())
        self._hook = hook

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            for cell, flag in self._flags:
                cell.get_flags()[flag] = True
                kind = vars(cell)["mixed_precision_type"] = getattr(self._kinds, flag.upper())
                self._set(cell, kind)
            for cell in self._hooked:
                # register_forward_hook would make every graph of the process compile again.
                cell._forward_hook[_HOOK] = self._hook
            yield
        finally:
            for cell, flag in self._flags:
                cell.get_flags().pop(flag, None)
                vars(cell)["mixed_precision_type"] = None
                self._set(cell, self._kinds.NOTSET)
            for cell in self._hooked:
                cell._forward_hook.pop(_HOOK, None)
