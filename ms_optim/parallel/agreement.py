"""Checks that fail on every rank or on none, so that no rank is left waiting for another."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from .groups import stage_ranks, world_size

Facts = dict[str, Any]


def agree(describe: Callable[[], Facts]) -> Facts:
    """Return `describe()`, once it is known to have given the same on all ranks of this stage.

    The facts are JSON values by subject, such as a parameter's name. If `describe` raises on some
    rank, or two ranks differ, every rank raises. All ranks must call this together.
    """
    if world_size() == 1:
        return describe()
    facts: Facts = {}
    error = None
    try:
        facts = describe()
        report = {"facts": facts}
        text = json.dumps(report)
    except Exception as caught:  # Raised below, after the other ranks have heard of it.
        error = caught
        text = json.dumps({"error": str(caught), "type_error": isinstance(caught, TypeError)})

    # The usual case costs one small collective; the full reports travel only to explain a failure.
    digests = _from_all(hashlib.sha256(text.encode()).digest() + bytes([error is not None]), 33)
    size = len(stage_ranks())
    if not any(d[-1] or d != digests[r - r % size] for r, d in enumerate(digests)):
        return facts
    data = text.encode()
    longest = max(int(length) for length in _from_all(b"%d" % len(data), 20))
    reports = [json.loads(item) for item in _from_all(data, longest)]
    raise error or _explain(reports, size)


def _from_all(data: bytes, width: int) -> list[bytes]:
    codes = np.frombuffer(data.ljust(width), np.uint8).astype(np.int32)
    rows = ops.AllGather()(Tensor(codes)).asnumpy().reshape(-1, width)
    return [row.astype(np.uint8).tobytes() for row in rows]


def _explain(reports: list[dict[str, Any]], stage_size: int) -> Exception:
    for rank, report in enumerate(reports):
        if "error" in report:
            kind = TypeError if report["type_error"] else ValueError
            return kind(f"on rank {rank}: {report['error']}")
    for rank, report in enumerate(reports):
        first = rank - rank % stage_size
        ours, theirs = reports[first]["facts"], report["facts"]
        for subject in {**ours, **theirs}:
            if ours.get(subject) != theirs.get(subject):
                return ValueError(
                    f"{subject}: ranks disagree about the layout; rank {first} has "
                    f"{ours.get(subject, 'no such thing')} and rank {rank} has "
                    f"{theirs.get(subject, 'no such thing')}"
                )
    return ValueError("ranks disagree about the order of the parameters")
