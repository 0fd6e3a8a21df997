"""The rates in checkpoint format 1: the constants as they last were, named by their position.

It does not say how the run was set up, so a rate that the run changed looks like one that the user
has changed since.
"""

import math
import warnings
from collections.abc import Collection, Mapping

import mindspore as ms
from mindspore import Tensor

from .rate_group import RateGroup, lead_group
from .reference_rate import listing

_TINY = 1e-30  # lets rates of 0 be compared by their logarithms
_SAME = 1e-4


def restore(
    groups: Collection[RateGroup], saved: Mapping[str, float], position: int, has_run: bool
) -> None:
    """Go on at the saved run's rates, but for those that were set between building and loading."""
    if not saved or any(group.source.scheduled for group in groups):
        return
    untouched = [g for g in groups if has_run or (g.constant, g.factor) == (g.built_with, 1)]
    ours = {group.source.value.name: group.constant for group in groups}
    as_built = sorted(ours.values()) == sorted(saved.values())
    if any(group.following for group in groups):
        factor = _factor_on_schedule(groups, saved, position, as_built)
        for group in untouched:
            group.set_factor(factor)
        return
    if as_built:
        return
    # Other groups, or a separate schedule that is now gone, show that the user has changed theirs.
    if ours.keys() == saved.keys() and position == 0 and any(saved.values()):
        for group in untouched:
            group.set_constant(saved[group.source.value.name])
            group.set_factor(1.0)
    _warn(saved, {group.name: group.unchanged_rate() * group.factor for group in groups})


def _factor_on_schedule(
    groups: Collection[RateGroup], saved: Mapping[str, float], position: int, as_built: bool
) -> float:
    """What makes a separate schedule stand for the group that it stood for in the saved run."""
    schedule, ratio = lead_group(groups).driver
    ratios = {group.source: group.driver[1] for group in groups}.values()
    pairs = list(zip(sorted(ratios), sorted(saved.values())))
    # The latest update came before the position moved, unless it counts epochs.
    latest, now = (schedule.at(Tensor(max(at, 0), ms.int32)) for at in (position - 1, position))

    def distance(factor: float) -> float:
        return min(
            max(abs(math.log((value * own * factor + _TINY) / (old + _TINY))) for own, old in pairs)
            for value in (latest, now)
        )

    former = 1 / ratio if ratio else 1.0
    if distance(former) > _SAME and as_built and position == 0:  # the schedule is new
        return 1.0
    # It may have been given another group's peak since.
    factor = former if distance(former) <= _SAME else min((1.0, former), key=distance)
    if distance(factor) > _SAME or len(ratios) != len(saved):
        _warn(saved, {g.name: now * g.driver[1] * g.scale * factor for g in groups})
    return factor


def _warn(saved: Mapping[str, float], rates: Mapping[str, float]) -> None:
    warnings.warn(
        f"the checkpoint has the rates {listing(saved)}, and the optimizer was set up for others; "
        f"its old format does not say which are meant, so training goes on at {listing(rates)}; "
        "set step.rates to choose",
        stacklevel=2,
    )
