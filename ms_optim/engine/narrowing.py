"""Saying so when saved state is rounded to the type of its half-precision parameter."""

import inspect
import warnings
from functools import cache
from typing import Any

from mindspore import Parameter

from .._mindspore.loading import saved_type


class _Watched:
    def set_data(self, data: Any, *args: Any, **named: Any) -> Any:
        if (saved := saved_type(inspect.currentframe())) is not None:
            warn_if_narrowed(self, saved)
        return super().set_data(data, *args, **named)  # type: ignore[misc]


def watch(state: Parameter) -> None:
    """Mark state that is narrow because its parameter is, and not because the user named a type."""
    state.__class__ = _subclass(state.__class__)  # Parameter.__new__ ignores subclasses


def warn_if_narrowed(state: Any, saved: Any) -> None:
    """Call before loading values into `state`. `saved` is their type, or its name."""
    own = str(state.dtype).lower()
    if isinstance(state, _Watched) and str(saved).lower() != own:
        # It names no tensor, so that Python shows it once and not for each of them.
        warnings.warn(
            f"the saved optimizer state is rounded to {own}, the type of the weights, which "
            "changes the next updates; state_dtype: float32 keeps it whole",
            stacklevel=1,
        )


@cache
def _subclass(base: type) -> type:
    return type(base.__name__, (_Watched, base), {})
