"""What a Cell's own code refers to. MindSpore has no way to ask that before the code has run."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mindspore import nn


def reads(cell: nn.Cell) -> Iterator[tuple[str, Any]]:
    """The names in `construct` and the functions that it calls, with what they may stand for.

    An attribute's name begins with a dot. Where nothing is known, the value is None.
    """
    waiting, seen = [type(cell).construct], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function in seen or not _is_users(function):
            continue
        seen.add(function)
        for name, value in _resolved(function, cell):
            if isinstance(value, FunctionType | staticmethod):
                waiting.append(value)
            yield name, value


def _resolved(function: FunctionType, cell: nn.Cell) -> Iterator[tuple[str, Any]]:
    names = _names(function.__code__)
    named = {name: function.__globals__.get(name) for name in names if name[0] != "."}
    holders = [value for value in named.values() if isinstance(value, ModuleType | type)]
    if "super" in named:
        holders += type(cell).__mro__
    yield from named.items()
    for name in names - named.keys():
        yield name, _attribute(cell, name[1:])
        yield from (
            (name, vars(holder)[name[1:]]) for holder in holders if name[1:] in vars(holder)
        )


def _is_users(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return (function.__module__ or "").partition(".")[0] not in ("mindspore", "numpy")


def _attribute(cell: nn.Cell, name: str) -> Any:
    """Without running a property. A Cell keeps its Parameters and buffers apart from the rest."""
    found = inspect.getattr_static(cell, name, None)
    return getattr(cell, name, None) if found is None else found


@cache
def _names(code: CodeType) -> frozenset[str]:
    prefixes = {"LOAD_GLOBAL": "", "LOAD_ATTR": ".", "LOAD_METHOD": ".", "LOAD_SUPER_ATTR": "."}
    own = (
        prefixes[i.opname] + i.argval for i in dis.get_instructions(code) if i.opname in prefixes
    )
    return frozenset(own).union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))
