"""Copies of a rule with a group's hyperparameters, or with a momentum that follows a schedule."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import checks
from . import arguments
from .rule import Rule


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, list | tuple) and len(value) > 2:  # as Adan has
        return tuple(checks.fraction(f"{name}[{n}]", beta) for n, beta in enumerate(value))
    return arguments.betas(name, value)


_CHECKS: dict[str, Any] = {
    "betas": _betas,
    "momentum": checks.fraction,
    "eps": lambda name, value: checks.number(name, value, positive=True),
}
KEYS = tuple(_CHECKS)


def for_groups(
    rules: Sequence[Rule | None],
    options: Sequence[Mapping[str, Any]],
    names: Sequence[str],
    backend: str,
) -> list[Rule | None]:
    """Each parameter's rule, with its group's options. Parameters that agree share one copy."""
    copies: dict[Any, Rule] = {}
    result: list[Rule | None] = []
    taken = set()
    for rule, given, name in zip(rules, options, names):
        if rule is None:
            result.append(None)
            continue
        values = {key: _CHECKS[key](f"{name}: {key}", given[key]) for key in KEYS if key in given}
        values = {key: value for key, value in values.items() if hasattr(rule, key)}
        if "betas" in values and len(values["betas"]) != len(wanted := getattr(rule, "betas", ())):
            raise ValueError(f"{name}: {rule.name} takes {len(wanted)} betas, not {given['betas']}")
        taken |= {(id(given), key) for key in values}
        identity = id(rule), *values.items()
        if identity not in copies:
            copies[identity] = replaced(rule, backend=backend, **values)
        result.append(copies[identity])
    for rule, given, name in zip(rules, options, names):
        for key in KEYS:
            if rule is not None and key in given and (id(given), key) not in taken:
                taken.add((id(given), key))
                warnings.warn(
                    f"{name}: its group's {key} has no effect, since {rule.name} has none",
                    stacklevel=2,
                )
    return result


def with_momentum(rule: Any, momentum: Any) -> Rule:
    """The rule with this as its `momentum`, or as the first of its `betas`."""
    if hasattr(rule, "momentum"):
        return replaced(rule, momentum=momentum)
    others = rule.cycled_betas if hasattr(rule, "cycled_betas") else rule.betas[1:]
    return replaced(rule, betas=(momentum, *others))


def has_momentum(rule: Rule) -> bool:
    return hasattr(rule, "momentum") or hasattr(rule, "betas")


def replaced(rule: Rule, **values: Any) -> Rule:
    result = copy.copy(rule)
    vars(result).update(values)
    return result
