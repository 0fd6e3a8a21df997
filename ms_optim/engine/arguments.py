"""Checks of what every optimizer takes: parameters, groups, rates, decays and gradients."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from .. import checks
from .sources import ListedRates

FLOATS = (ms.float32, ms.float16, ms.bfloat16)
DEFAULT = "default"  # the name of the one group that a plain list of parameters makes
_STOCK_KEYS = ("params", "lr", "weight_decay", "order_params", "grad_centralization")


@dataclass(frozen=True)
class Group:
    """What a group says beyond the keys that `nn.Optimizer` takes."""

    name: str
    lr_scale: float = 1.0
    rule_options: dict[str, Any] = field(default_factory=dict)


def rate(name: str, value: Any, stored_as: str) -> Any:
    """A number or a schedule. A list of rates becomes one, whose Parameter is named `stored_as`."""
    if isinstance(value, LearningRateSchedule):
        return value
    if isinstance(value, Tensor):
        value = value.astype(ms.float32).asnumpy()
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return checks.number(name, value)
    rates = [checks.number(f"{name}[{index}]", each) for index, each in enumerate(value)]
    if not rates:
        raise ValueError(f"{name} is an empty list; give one rate for each step")
    return ListedRates(rates, stored_as)


def decay(name: str, value: Any) -> Any:
    """A number, or a Cell that gives one for each step."""
    return value if isinstance(value, nn.Cell) else checks.number(name, value)


def betas(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a pair of numbers in [0, 1), but got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers in [0, 1), but got {value!r}")
    return checks.fraction(f"{name}[0]", value[0]), checks.fraction(f"{name}[1]", value[1])


def parameters(params: Any, rule_keys: Collection[str]) -> tuple[list[Any], dict[int, Group]]:
    """Return what `nn.Optimizer` takes, a tied parameter once, and each one's group by its id."""
    if isinstance(params, nn.Cell | Tensor | str | dict) or not isinstance(params, Iterable):
        raise TypeError(
            "params must be a list of Parameters or of groups, such as "
            f"network.trainable_params(), but got {type(params).__name__}"
        )
    listed = list(params)
    if not listed:
        raise ValueError("params is empty")
    if not all(isinstance(item, dict) for item in listed):
        listed = _distinct(listed)
        return listed, dict.fromkeys(map(id, listed), Group(DEFAULT))
    stock: list[dict[str, Any]] = []
    groups: dict[int, Group] = {}
    names: set[str] = set()
    for number, given in enumerate(listed):
        keys = _stock_keys(f"group {number}", given, rule_keys, len(stock))
        if "order_params" in keys:
            stock.append(keys)
            continue
        group = _group(number, given, rule_keys)
        if group.name in names:
            raise ValueError(f"group {number}: another group is already named {group.name!r}")
        names.add(group.name)
        if keys["params"]:
            stock.append(keys)
            groups.update(dict.fromkeys(map(id, keys["params"]), group))
    if not groups:
        raise ValueError("params is empty: no group holds a parameter")
    return stock, groups


def _group(number: int, given: dict[str, Any], rule_keys: Collection[str]) -> Group:
    label, name = f"group {number}", given.get("name", f"group{number}")
    if not isinstance(name, str):
        raise TypeError(f"{label}: name must be a string, but got {name!r}")
    if not name:
        raise ValueError(f"{label}: name is empty")
    if "use_muon" in given:
        checks.flag(f"{label}: use_muon", given["use_muon"])
    lr_scale = checks.number(f"{label}: lr_scale", given.get("lr_scale", 1.0))
    return Group(name, lr_scale, {key: given[key] for key in rule_keys if key in given})


def _stock_keys(
    label: str, given: dict[str, Any], rule_keys: Collection[str], position: int
) -> dict[str, Any]:
    known = (*_STOCK_KEYS, "lr_scale", "name", *rule_keys)
    for key in given:
        if key not in known:
            hint = checks.nearest(str(key), known) or f"; use {', '.join(known)}"
            raise ValueError(f"{label}: unknown key {key!r}{hint}")
    if "order_params" in given:
        return {**given, "order_params": _distinct(given["order_params"])}
    group = {key: value for key, value in given.items() if key in _STOCK_KEYS}
    if "params" not in group:
        raise ValueError(f"{label} has no key 'params'")
    if group.get("grad_centralization"):
        raise ValueError(f"{label}: grad_centralization is not supported")
    group["params"] = _distinct(group["params"])
    if "lr" in group:
        group["lr"] = rate(f"{label}: lr", group["lr"], f"learning_rate_group_{position}")
    if "weight_decay" in group:
        group["weight_decay"] = decay(f"{label}: weight_decay", group["weight_decay"])
    return group


def _distinct(params: Iterable[Any]) -> list[Parameter]:
    distinct = list({id(param): param for param in params}.values())
    for param in distinct:
        if not isinstance(param, Parameter):
            raise TypeError(f"params must hold Parameters, but has a {type(param).__name__}")
        if param.dtype not in FLOATS:
            raise TypeError(
                f"{param.name}: the type {param.dtype} cannot be trained; use float32, float16 or "
                "bfloat16"
            )
    return distinct


def gradients(names: Sequence[str], shapes: Sequence[Any], given: Sequence[Any]) -> bool:
    """`given` holds each gradient's shape and type, or None for one that is no dense Tensor."""
    if len(given) != len(names):
        raise ValueError(f"got {len(given)} gradients for {len(names)} parameters")
    for name, shape, gradient in zip(names, shapes, given):
        if gradient is None:
            raise TypeError(f"{name}: the gradient must be a dense Tensor")
        if gradient[0] != shape:
            raise ValueError(f"{name}: the gradient has shape {gradient[0]}, not {shape}")
        if gradient[1] not in FLOATS:
            raise TypeError(
                f"{name}: the gradient is {gradient[1]}; use float32, float16 or bfloat16"
            )
    return True
