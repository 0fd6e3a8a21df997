"""Checks that fail on every rank or on none, so that no rank is left waiting for another."""

import hashlib
import itertools
import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from .groups import is_simulated, on_cpu, shapes_are_global, stage_ranks, world_size

Facts = dict[str, Any]
_log = logging.getLogger("ms_optim")
_PATIENCE = 30  # seconds
_KINDS = {kind.__name__: kind for kind in (TypeError, ValueError, FileNotFoundError, OSError)}
# An error that is not to be passed on to the other ranks is marked, with the time of that: the same
# object may be raised again later, and is then news to them.
_SETTLED, _clock = "ms_optim_settled", itertools.count()
_DIGITS, _SHORT = 10, 118  # a report's length, and how much of it travels along with that


def together(work: Callable[[], Any], at: str = "") -> list[Any]:
    """Return what `work()` gave on each rank, as JSON values. If one rank raises, all do.

    Args:
        at: Names this place, such as "an update". All raise if some rank has come to another.
    """
    if world_size() == 1:
        return [work()]
    with failing_together():
        report = json.dumps({"result": work(), "at": at})
    with in_collectives():
        reports = _exchange(report)
        for rank, theirs in enumerate(reports):
            if "error" in theirs:
                raise _KINDS.get(theirs["kind"], RuntimeError)(f"on rank {rank}: {theirs['error']}")
        for rank, theirs in enumerate(reports):
            if theirs["at"] != reports[0]["at"]:
                first, other = (own["at"] or "something else" for own in (reports[0], theirs))
                raise RuntimeError(
                    f"rank 0 has come to {first}, and rank {rank} to {other}; all ranks must take "
                    "the same number of steps, and save, load and evaluate together"
                )
    return [theirs["result"] for theirs in reports]


def meet(at: str) -> None:
    """Wait for the other ranks, and raise if one of them has failed."""
    together(lambda: None, at)


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises on one rank, the others raise at their next `together` or `meet`.

    It costs nothing otherwise. Any other collective on their way must come after a `meet`.
    """
    began = next(_clock)
    try:
        yield
    except (Exception, SystemExit) as error:
        if world_size() > 1 and not _is_settled(error, began):
            _announce(error)
        raise


@contextmanager
def all_or_none(work: str) -> Iterator[None]:
    """The block ends well on every rank, or raises on every rank."""
    with failing_together():
        yield
    meet(f"the end of {work}")


@contextmanager
def in_collectives() -> Iterator[None]:
    """An error in the block stays on its rank: the others are where they cannot hear of it."""
    try:
        yield
    except Exception as error:
        if world_size() > 1:
            setattr(error, _SETTLED, next(_clock))
        raise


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


def _announce(error: BaseException) -> None:
    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), None)
    text = str(error) if kind else f"{type(error).__name__}: {error}"
    setattr(error, _SETTLED, next(_clock))
    # They may never come, if they wait in a collective of the user's.
    message = "this rank has failed, and is waiting to tell the others: %s"
    notice = threading.Timer(_PATIENCE, _log.error, (message, text))
    notice.daemon = True
    notice.start()
    try:
        with suppress(RuntimeError):  # they are gone, and the first error says more
            _exchange(json.dumps({"error": text, "kind": kind}))
    finally:
        notice.cancel()


def _is_settled(error: BaseException | None, since: int) -> bool:
    if error is None:
        return False
    return getattr(error, _SETTLED, -1) > since or _is_settled(error.__cause__, since)


def _exchange(report: str) -> list[dict[str, Any]]:
    """Every rank's report. Short ones take one collective, since ranks meet at each update."""
    if is_simulated():
        return [json.loads(report) for _ in range(world_size())]
    data = report.encode()
    heads = _from_all(b"%*d%s" % (_DIGITS, len(data), data[:_SHORT]), _DIGITS + _SHORT)
    if not all(head[:_DIGITS].strip().isdigit() for head in heads):
        raise RuntimeError("the ranks are out of step: some are in another collective")
    longest = max(int(head[:_DIGITS]) for head in heads)
    texts = _from_all(data, longest) if longest > _SHORT else [head[_DIGITS:] for head in heads]
    return [json.loads(text) for text in texts]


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
