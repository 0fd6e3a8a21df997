"""What a checkpoint keeps of rates: how each group was set up, and what the run made of that."""

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import mindspore as ms
from mindspore import Tensor

from ..tensors import overwrite
from .rate_group import RateGroup
from .sources import Source, declared_peak


def record(groups: Collection[RateGroup]) -> dict[str, Any]:
    """The groups as JSON, by their parameters' names."""
    records = []
    used: dict[str, float] = {}
    for group in groups:
        records.append(
            {
                "parameters": [param.name for param, _ in group.parameters],
                "settings": _settings(group),
                "constant": group.constant if group.is_constant else None,
                "factor": group.factor,
            }
        )
        rates = {place: float(group.table.used[place].asnumpy()) for place in group.shares}
        used |= {p.name: rates[at] for p, at in group.parameters if math.isfinite(rates[at])}
    return {"groups": records, "used": used}


def restore(groups: Collection[RateGroup], saved: Mapping[str, Any], has_run: bool) -> None:
    """Take back what the run had changed, for each group whose settings are still the same."""
    records = {name: group for group in saved["groups"] for name in group["parameters"]}
    wanted: dict[str, tuple[float | None, float]] = {}
    for group in groups:
        for place, name in {place: param.name for param, place in group.parameters}.items():
            overwrite(group.table.used[place], Tensor(saved["used"].get(name, 0), ms.float32))
        found = [records[param.name] for param, _ in group.parameters if param.name in records]
        settings = _settings(group)
        if not found or any(each["settings"] != settings for each in found):
            continue
        states = {(each["constant"], each["factor"]) for each in found}
        if len(states) > 1:
            warnings.warn(
                f"the saved run had changed the rates of the parameters of {group.name!r} in "
                "different ways, and one group cannot; it goes on at "
                f"{group.unchanged_rate() * group.factor:g}",
                stacklevel=2,
            )
            continue
        ((constant, factor),) = states
        # A rate that was set between building and loading is the user's, and stays.
        if has_run or factor != 1 or constant not in (None, group.built_with):
            wanted[group.name] = constant, factor
    _apply(groups, wanted)


def _apply(groups: Collection[RateGroup], wanted: Mapping[str, tuple[float | None, float]]) -> None:
    """Set these groups' constants and factors, and move no other group that shares a constant."""
    constants: dict[Source, set[float | None]] = {group.source: set() for group in groups}
    for group in groups:
        if group.is_constant:
            own = wanted[group.name][0] if group.name in wanted else group.constant
            constants[group.source].add(own)
    for group in groups:
        if group.name not in wanted:
            continue
        constant, factor = wanted[group.name]
        if constant is not None:
            if len(constants[group.source]) > 1 and group.constant:
                factor *= constant / group.constant
            else:
                group.set_constant(constant)
        group.set_factor(factor)


def _settings(group: RateGroup) -> list[Any]:
    """What the user chose for a group, in terms that do not depend on the other groups."""
    source, ratio = group.driver
    schedule = None
    if source.scheduled:
        peak = declared_peak(source.value)
        schedule = [source.describe(), None if peak is None else f"{peak * ratio:.5g}"]
    return [schedule, group.built_with, group.scale]
