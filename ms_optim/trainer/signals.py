"""Putting off SIGTERM and Ctrl-C until a step is done."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn

from ..parallel.agreement import together


class Interruption:
    """Inside `with`, signals are only noted, except for a second Ctrl-C.

    While a graph or a pipeline runs, MindSpore's own handler turns Ctrl-C into SIGTERM.
    """

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number

    def agree(self, stopping: bool) -> tuple[bool, bool]:
        """Whether any rank has had a signal, and whether any is `stopping`."""
        numbers, stops = zip(*together(lambda: (self.number, bool(stopping)), "the next iteration"))
        self.number = self.number or max(numbers)
        return any(numbers), any(stops)

    def exit(self) -> NoReturn:
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)
