"""Copies of a rule with a group's hyperparameters, or with a momentum that follows a schedule."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import checks
from . import arguments
from .rule import Rule

_CHECKS: dict[str, Any] = {
    "betas": arguments.betas,
    "momentum": checks.fraction,
    "eps": lambda name, value: checks.number(name, value, positive=True),
}
KEYS = tuple(_CHECKS)
CYCLED_BETA2 = 0.99  # DeepSpeed's OneCycle sets it along with β₁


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


def with_momentum(rule: Rule, momentum: Any) -> Rule:
    """The rule with this as its `momentum`, or as the first of its `betas`."""
    if hasattr(rule, "momentum"):
        return replaced(rule, momentum=momentum)
    return replaced(rule, betas=(momentum, CYCLED_BETA2))


def has_momentum(rule: Rule) -> bool:
    return hasattr(rule, "momentum") or hasattr(rule, "betas")


def replaced(rule: Rule, **values: Any) -> Rule:
    result = copy.copy(rule)
    vars(result).update(values)
    return result
