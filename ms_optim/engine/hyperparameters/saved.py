"""What a checkpoint keeps of the table: how each group was set up, and what the run changed."""

import json
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from .groups import Group
from .table import Source, declared_peak, set_variable


def record(groups: Collection[Group]) -> dict[str, Any]:
    """The groups as JSON, by their parameters' names."""
    records = []
    used: dict[str, float] = {}
    for group in groups:
        records.append(
            {
                "parameters": [param.name for param, _ in group.parameters],
                "settings": _settings(group),
                "constant": None if group.source.scheduled else group.constant,
                "factor": group.factor,
                "changed": {
                    name: _as_json([group.first_values[name], value])
                    for name, value in group.values().items()
                    if _as_json(value) != _as_json(group.first_values[name])
                },
            }
        )
        rates = {place: float(group.table.used[place].asnumpy()) for place in group.shares}
        used |= {p.name: rates[at] for p, at in group.parameters if math.isfinite(rates[at])}
    return {"groups": records, "used": used}


def restore(
    groups: Collection[Group], saved: Mapping[str, Any], has_run: bool, always: bool
) -> None:
    """Take back what the run had changed, for each group whose settings are still the same."""
    records = {name: group for group in saved["groups"] for name in group["parameters"]}
    wanted: dict[str, tuple[float | None, float]] = {}
    for group in groups:
        for place, name in {place: param.name for param, place in group.parameters}.items():
            set_variable(group.table.used[place], saved["used"].get(name, 0))
        found = [records[param.name] for param, _ in group.parameters if param.name in records]
        if found:
            _restore_values(group, found, has_run, always)
        settings = _settings(group)
        if not found or not (always or all(each["settings"] == settings for each in found)):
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
        if always or has_run or factor != 1 or constant not in (None, group.built_with):
            wanted[group.name] = constant if group.is_constant else None, factor
    _apply(groups, wanted)


def _restore_values(group: Group, found: list[Any], has_run: bool, always: bool) -> None:
    """The same for the decay and the rules' hyperparameters."""
    for name, present in group.values().items():
        first = group.first_values[name]
        changes = [each.get("changed", {}).get(name) for each in found]
        try:
            if changes.count(changes[0]) != len(changes):
                raise ValueError(f"its parameters had different values of {name}")
            if changes[0] and (always or changes[0][0] == _as_json(first)):
                group.change(name, changes[0][1])()
            elif (always or has_run) and _as_json(present) != _as_json(first):
                group.change(name, first)()
        except ValueError as error:
            message = f"the group {group.name!r} keeps {name}={present}, unlike the saved run"
            warnings.warn(f"{message}: {error}", stacklevel=2)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _apply(groups: Collection[Group], wanted: Mapping[str, tuple[float | None, float]]) -> None:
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


def _settings(group: Group) -> list[Any]:
    """What the user chose for a group, in terms that do not depend on the other groups."""
    source, ratio = group.driver
    schedule = None
    if source.scheduled:
        peak = declared_peak(source.value)
        schedule = [source.describe(), None if peak is None else f"{peak * ratio:.5g}"]
    return [schedule, group.built_with, group.scale]
