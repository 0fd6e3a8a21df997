"""The communication groups that exist, which MindSpore only lists in private."""

from . import lookup


def existing(ranks: tuple[int, ...]) -> str | None:
    """The name of a group of these ranks in this order, the same on each of them, or None."""
    known = lookup(
        "mindspore.communication._comm_helper:_ExistingGroup.ITEMS",
        without="the model's communication groups are not used again",
    )
    return min((name for name, own in (known or {}).items() if tuple(own) == ranks), default=None)
