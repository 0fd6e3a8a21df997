"""Gradients through `dict(loss=loss)` in graph code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from . import lookup

_PACKAGES = ("mindspore.graph._parse", "mindspore._extends.parse")
_INTERPRETED, _KEY = "_unsupported_python_builtin_type", "class 'dict'"
_WITHOUT = 'no gradient may flow through dict(loss=...); write {"loss": ...}'


class _WithoutDict(tuple[type, ...]):
    """The types that the parser leaves to Python, of which `dict` is none for one thread."""

    def __init__(self, _: Any) -> None:
        self.thread = threading.get_ident()

    def __contains__(self, value: object) -> bool:
        ours = value is dict and threading.get_ident() == self.thread
        return not ours and super().__contains__(value)


@cache
def _parser() -> tuple[Any, dict[str, Any]] | None:
    if lookup(*(f"{name}.parser:{_INTERPRETED}" for name in _PACKAGES), without=_WITHOUT) is None:
        return None
    paths = (f"{name}.resources:convert_class_to_function_map" for name in _PACKAGES)
    if (functions := lookup(*paths, without=_WITHOUT)) is None:
        return None
    return lookup(*(f"{name}:parser" for name in _PACKAGES), without=_WITHOUT), functions


@contextmanager
def differentiable_dicts() -> Iterator[None]:
    """What this thread compiles inside the block takes `dict(loss=loss)` as `{"loss": loss}`.

    MindSpore hands the call to the interpreter, and every gradient through it is then zero.
    """
    found = _parser()
    if found is None or _KEY in found[1]:
        yield
        return
    parser, functions = found
    interpreted = getattr(parser, _INTERPRETED)
    try:
        setattr(parser, _INTERPRETED, _WithoutDict(interpreted))
        functions[_KEY] = _dict
        yield
    finally:
        setattr(parser, _INTERPRETED, interpreted)
        functions.pop(_KEY, None)


def _dict(*sources: Any, **keywords: Any) -> dict[Any, Any]:
    result = {}
    for source in sources + (keywords,):
        for key, value in source.items() if isinstance(source, dict) else source:
            result[key] = value
    return result
