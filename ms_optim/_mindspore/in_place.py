"""Compiling `x += y` as `x = x + y`, which MindSpore also does wherever it cannot work in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from . import lookup


@contextmanager
def out_of_place() -> Iterator[None]:
    """A block that compiles so. An operator that works in place is never recomputed."""
    augmented, plain = _operators()
    before = dict(augmented)
    try:
        augmented.update({kind: plain[kind] for kind in before if kind in plain})
        yield
    finally:
        augmented.update(before)


@cache
def _operators() -> tuple[dict[type, Any], dict[type, Any]]:
    """The parser's tables, by the type of an operator in the syntax tree."""
    without = "activation swap keeps the result of each `+=` in a block"
    augmented, plain = (
        lookup(f"mindspore.graph._parse.resources:{name}", without=without) or {}
        for name in ("parse_augassign_object_map", "parse_object_map")
    )
    return augmented, plain
