"""Putting Python's signal handlers off until a step has been counted."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# What terminals and job schedulers send to stop a run, or to announce that they will.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """A signal that comes inside the block is handled at its end; a second Ctrl-C at once.

    A handler that raises, or that saves, would otherwise find a graph run but not yet counted.
    """
    handlers: dict[int, Callable[..., Any]] = {}
    noted: list[tuple[int, FrameType | None]] = []
    inside = True

    def note(number: int, frame: FrameType | None) -> None:
        repeated = number == signal.SIGINT and any(number == seen for seen, _ in noted)
        noted.append((number, frame))
        if repeated or not inside:
            handle()

    def handle() -> None:
        while noted:
            number, frame = noted.pop(0)
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, note)
        yield
    finally:
        inside = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        handle()
