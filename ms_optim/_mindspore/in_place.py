"""Compiling `x += y` as `x = x + y`, which MindSpore also does wherever it cannot work in place."""

import ast
import inspect
import textwrap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from . import lookup


@contextmanager
def out_of_place(kinds: Collection[Any]) -> Iterator[None]:
    """A block that compiles so, unless the code of these Cells could tell the difference.

    An operator that works in place is never recomputed.
    """
    augmented, plain = ({}, {}) if any(map(_may_see_sums, kinds)) else _operators()
    before = dict(augmented)
    try:
        augmented.update({kind: plain[kind] for kind in before if kind in plain})
        yield
    finally:
        augmented.update(before)


@cache
def _may_see_sums(kind: type) -> bool:
    """Whether a method updates in place what is an argument, is no variable, or has two names."""
    own = (base for base in kind.__mro__[:-1] if not base.__module__.startswith("mindspore."))
    members = (item for base in own for name, item in vars(base).items() if name != "__init__")
    for function in filter(inspect.isfunction, members):
        try:
            nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        except (OSError, SyntaxError):  # then MindSpore cannot compile it either
            continue
        shared = {node.arg for node in nodes if isinstance(node, ast.arg)}
        for node in (node for node in nodes if isinstance(node, ast.Assign)):
            if not isinstance(node.value, ast.Call | ast.BinOp) or len(node.targets) > 1:
                shared |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        targets = (node.target for node in nodes if isinstance(node, ast.AugAssign))
        if any(not isinstance(target, ast.Name) or target.id in shared for target in targets):
            return True
    return False


@cache
def _operators() -> tuple[dict[type, Any], dict[type, Any]]:
    """The parser's tables, by the type of an operator in the syntax tree."""
    without = "activation swap keeps the result of each `+=` in a block"
    augmented, plain = (
        lookup(f"mindspore.graph._parse.resources:{name}", without=without) or {}
        for name in ("parse_augassign_object_map", "parse_object_map")
    )
    return augmented, plain
