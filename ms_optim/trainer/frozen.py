"""Noticing that a resumed run has lost what its hooks froze or thawed."""

import warnings

from mindspore import nn

from ..training.freezing import frozen_parts


class FrozenParts:
    """Hooks freeze by code of their own, which a checkpoint can neither hold nor run again."""

    def __init__(self, model: nn.Cell) -> None:
        self._model, self._first = model, frozen_parts(model)
        self._expected: dict[str, bool] = {}

    def changes(self) -> dict[str, bool]:
        """Whether each part is frozen, of those that are not as they were at first."""
        now = frozen_parts(self._model)
        return {**{part: part in now for part in sorted(now ^ self._first)}, **self._expected}

    def expect(self, changes: dict[str, bool]) -> None:
        """Take a checkpoint's `changes`, for the next `check`."""
        self._expected = changes

    def check(self) -> None:
        if not self._expected:
            return
        expected, self._expected, now = self._expected, {}, frozen_parts(self._model)
        if lost := [part for part, frozen in expected.items() if frozen != (part in now)]:
            done = "frozen" if expected[lost[0]] else "thawed"
            others = f", and {len(lost) - 1} more parts differ" if lost[1:] else ""
            warnings.warn(
                f"the saved run had {done} {lost[0]}, but this one has not{others}; a hook that "
                "freezes or thaws must do so again after a resume, as with `trainer.epoch >= 2`",
                stacklevel=2,
            )
