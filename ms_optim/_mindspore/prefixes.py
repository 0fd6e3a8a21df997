"""Whether a Cell was built with `auto_prefix`, which it does not tell."""

from mindspore import nn

from . import warn_of_missing


def prefixes_names(cell: nn.Cell) -> bool:
    """Whether the names of its children's parameters start with the child's own name."""
    if not hasattr(cell, "_auto_prefix"):
        warn_of_missing("Cell._auto_prefix", "checkpoints name buffers by their whole paths")
    return bool(getattr(cell, "_auto_prefix", True))
