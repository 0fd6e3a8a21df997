"""Whether a Cell computes in float32 on purpose, as rotary embeddings and RMS norms do.

MindSpore's casts cannot tell that from code which is float32 by default. So this reads the Cell's
code for the name of the type.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn


def asks_for_float32(cell: nn.Cell) -> bool:
    """Whether `construct`, or a function that it calls, names float32 or calls `.float()`."""
    return any(
        name in ("float32", ".float32", ".float") or value is ms.float32
        for name, value in _reads(cell)
    )


def reads_fine_constants(cell: nn.Cell, bits: int) -> bool:
    """Whether its code reads a constant that a mantissa of `bits` bits would round."""
    constants = (
        value
        for _, value in _reads(cell)
        if isinstance(value, Tensor) and not (isinstance(value, Parameter) and value.requires_grad)
    )
    return any(_rounds(constant, bits) for constant in constants if constant.dtype == ms.float32)


def _rounds(constant: Tensor, bits: int) -> bool:
    if constant.has_init:  # it has no values yet
        return True
    values = constant.asnumpy()
    values = values[np.abs(values) <= np.finfo(np.float16).max]  # a mask's -1e9 need not be exact
    return bool((values.view(np.uint32) % (1 << 23 - bits)).any())


def _reads(cell: nn.Cell) -> Iterator[tuple[str, Any]]:
    """The names in a Cell's own code, attributes with a dot, and what they stand for if known."""
    waiting, seen = [type(cell).construct], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not _is_users(function):
            continue
        seen.add(function)
        for name in _names(function.__code__):
            value = _attribute(cell, name[1:]) if name[0] == "." else function.__globals__.get(name)
            if isinstance(value, FunctionType | staticmethod):
                waiting.append(value)
            yield name, value


def _is_users(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return (function.__module__ or "").partition(".")[0] != "mindspore"


def _attribute(cell: nn.Cell, name: str) -> Any:
    """Without running a property. A Cell keeps its Parameters and buffers apart from the rest."""
    found = inspect.getattr_static(cell, name, None)
    return getattr(cell, name, None) if found is None else found


@cache
def _names(code: CodeType) -> frozenset[str]:
    prefixes = {"LOAD_GLOBAL": "", "LOAD_ATTR": ".", "LOAD_METHOD": "."}
    own = (
        prefixes[i.opname] + i.argval for i in dis.get_instructions(code) if i.opname in prefixes
    )
    return frozenset(own).union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))
