"""Which of an optimizer's constant rates a separate schedule stands for.

That rate follows the schedule, and the others keep their ratio to it. The choice looks at values
alone, so the order of the groups cannot matter.
"""

import math
from collections.abc import Callable, Mapping

# A peak within this factor of a group's rate may well have been meant for that group.
_NEAR = 3.0


def reference_rate(
    rates: Mapping[str, float], default: float | None, peak: Callable[[], float | None]
) -> float:
    """Choose the rate, or raise ValueError if the choice would be a guess.

    Args:
        rates: Each group's constant rate, by its name.
        default: The optimizer's own `learning_rate`, if it is known.
        peak: Gives the schedule's top rate, if that is known.
    """
    values = sorted(set(rates.values()))
    if len(values) == 1:
        return values[0]
    top = peak()
    inherited = _find(default, values)
    reference = _find(top, values if default is None else [*values, default])
    if reference is None and inherited is not None:
        rivals = [value for value in values if value > inherited and _is_near(top, value)]
        if not rivals or _is_near(top, inherited):
            reference = inherited
    listing = ", ".join(f"{rate:g} ({name})" for name, rate in rates.items())
    if reference is None:
        which = "the schedule" if top is None else f"the schedule, whose peak is {top:g},"
        raise ValueError(
            f"it is unclear which of the rates {listing} {which} stands for; make its peak one "
            "of them, or give the groups an lr_scale in place of an lr"
        )
    if reference == 0:
        raise ValueError(
            f"the rates {listing} keep their ratio to the optimizer's rate, so it cannot be 0"
        )
    return reference


def _find(wanted: float | None, values: list[float]) -> float | None:
    if wanted is None:
        return None
    # The rates have been through float32.
    return next((value for value in values if math.isclose(value, wanted, rel_tol=1e-6)), None)


def _is_near(peak: float | None, rate: float) -> bool:
    return peak is not None and rate / _NEAR <= peak <= rate * _NEAR
