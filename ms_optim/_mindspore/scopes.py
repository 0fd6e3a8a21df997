"""A Cell's scope, which names its operators in a graph and so marks them for recomputation.

`Cell.recompute()` sets it, and there is no public way to undo that or to choose the name.
"""

from mindspore import nn

from . import warn_of_missing

RECOMPUTE = "recompute_"


def in_scope(scope: str) -> dict[str, str]:
    """The attributes that put a Cell's operators in `scope`."""
    return {"_scope": scope}


def recomputed_scope(cell: nn.Cell) -> str:
    """The scope that `cell.recompute()` would give it."""
    if not hasattr(cell, "_scope"):
        warn_of_missing("Cell._scope", "activation swap keeps what the layers in a block compute")
    return RECOMPUTE + (getattr(cell, "_scope", None) or "Default").removeprefix(RECOMPUTE)
