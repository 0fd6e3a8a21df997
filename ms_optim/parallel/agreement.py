"""Checks that fail on every rank or on none, so that no rank is left waiting for another."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from .groups import on_cpu, shapes_are_global, stage_ranks, world_size

Facts = dict[str, Any]
_KINDS = {kind.__name__: kind for kind in (TypeError, ValueError, FileNotFoundError, OSError)}


def together(work: Callable[[], Any]) -> list[Any]:
    """Return what `work()` gave on each rank, as JSON values. If one rank raises, all do."""
    if world_size() == 1:
        return [work()]
    error = None
    try:
        data = json.dumps({"result": work()}).encode()
    except Exception as caught:  # Raised below, after the other ranks have heard of it.
        error = caught
        kind = next((name for name, kind in _KINDS.items() if isinstance(caught, kind)), "other")
        data = json.dumps({"error": str(caught), "kind": kind}).encode()
    longest = max(int(length) for length in _from_all(b"%d" % len(data), 20))
    reports = [json.loads(item) for item in _from_all(data, longest)]
    for rank, report in enumerate(reports):
        if "error" in report:
            same: type[Exception] = _KINDS.get(report["kind"]) or RuntimeError
            raise error or same(f"on rank {rank}: {report['error']}")
    return [report["result"] for report in reports]


def agree(describe: Callable[[], Facts]) -> None:
    """Check that `describe()` gives the same on all ranks of this stage.

    The facts are JSON values by subject, such as a parameter's name. If `describe` raises on some
    rank, or two ranks differ, every rank raises. All ranks must call this together.

    On an accelerator it only calls `describe`. After a fault, a restarted node builds its
    optimizer alone, and would wait for ever in a collective.
    """
    if on_cpu() and not shapes_are_global():
        compare(describe)
    else:
        describe()


def compare(describe: Callable[[], Facts]) -> None:
    """`agree`, on any device."""
    facts: Facts = {}

    def digest() -> str:
        facts.update(describe())
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    # The usual case costs small collectives; the facts travel only to explain a difference.
    digests, size = together(digest), len(stage_ranks())
    if any(value != digests[rank - rank % size] for rank, value in enumerate(digests)):
        raise _explain(together(lambda: facts), size)


def _from_all(data: bytes, width: int) -> list[bytes]:
    codes = np.frombuffer(data.ljust(width), np.uint8).astype(np.int32)
    rows = ops.AllGather()(Tensor(codes)).asnumpy().reshape(-1, width)
    return [row.astype(np.uint8).tobytes() for row in rows]


def _explain(reports: list[dict[str, Any]], stage_size: int) -> Exception:
    for rank, report in enumerate(reports):
        first = rank - rank % stage_size
        ours, theirs = reports[first], report
        for subject in {**ours, **theirs}:
            if ours.get(subject) != theirs.get(subject):
                return ValueError(
                    f"{subject}: ranks disagree about it; rank {first} has "
                    f"{ours.get(subject, 'no such thing')} and rank {rank} has "
                    f"{theirs.get(subject, 'no such thing')}"
                )
    return ValueError("ranks disagree about the order of the parameters")
