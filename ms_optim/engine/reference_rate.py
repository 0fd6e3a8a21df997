"""Which of an optimizer's constant rates a separate schedule stands for.

That rate follows the schedule, and the others keep their ratio to it. The choice looks at values
alone, so the order of the groups cannot matter, unless the values do not tell.
"""

import math
import warnings
from collections.abc import Callable, Mapping

# A peak within this factor of a group's rate may well have been meant for that group.
_NEAR = 3.0


def reference_rate(
    rates: Mapping[str, float], default: float | None, lead: str, peak: Callable[[], float | None]
) -> float:
    """Choose the rate, with a warning if the choice is a guess.

    Args:
        rates: Each group's constant rate, by its name.
        default: The optimizer's own `learning_rate`, if it is known.
        lead: The group to choose where the values do not tell.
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
    is_guess = reference is None
    if reference is None:
        reference = rates[lead]
    if reference == 0:
        raise ValueError(
            f"the rates {listing(rates)} keep their ratio to the optimizer's, so it cannot be 0"
        )
    if is_guess:
        scale = (1.0 if top is None else top) / reference
        resulting = listing({name: rate * scale for name, rate in rates.items()})
        warnings.warn(
            f"it is unclear which of the rates {listing(rates)} the schedule stands for; it is "
            f"taken for that of {lead!r}, so the rates "
            + (f"are {resulting} times its own" if top is None else f"peak at {resulting}")
            + "; to choose, make its peak one of them, or give the groups an lr_scale in place "
            "of an lr",
            stacklevel=2,
        )
    return reference


def listing(rates: Mapping[str, float]) -> str:
    return ", ".join(f"{rate:g} ({name})" for name, rate in rates.items())


def _find(wanted: float | None, values: list[float]) -> float | None:
    if wanted is None:
        return None
    # The rates have been through float32.
    return next((value for value in values if math.isclose(value, wanted, rel_tol=1e-6)), None)


def _is_near(peak: float | None, rate: float) -> bool:
    return peak is not None and rate / _NEAR <= peak <= rate * _NEAR
