"""Checks of what every optimizer takes: parameters, groups, rates, decays and gradients."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from .. import checks

FLOATS = (ms.float32, ms.float16, ms.bfloat16)
_GROUP_KEYS = ("params", "lr", "weight_decay", "order_params", "grad_centralization")


def rate(name: str, value: Any) -> Any:
    """A number, a schedule, or a list with one rate for each step."""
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
    return rates


def decay(name: str, value: Any) -> Any:
    """A number, or a Cell that gives one for each step."""
    return value if isinstance(value, nn.Cell) else checks.number(name, value)


def betas(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a pair of numbers in [0, 1), but got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers in [0, 1), but got {value!r}")
    return checks.fraction(f"{name}[0]", value[0]), checks.fraction(f"{name}[1]", value[1])


def parameters(params: Any, rule_keys: Collection[str]) -> tuple[list[Any], dict[int, Any]]:
    """Return what `nn.Optimizer` takes, a tied parameter once, and rule options by its id."""
    if isinstance(params, nn.Cell | Tensor | str | dict) or not isinstance(params, Iterable):
        raise TypeError(
            "params must be a list of Parameters or of groups, such as "
            f"network.trainable_params(), but got {type(params).__name__}"
        )
    listed = list(params)
    if not listed:
        raise ValueError("params is empty")
    if not all(isinstance(item, dict) for item in listed):
        return _distinct(listed), {}
    groups, marked = [], {}
    for number, given in enumerate(listed):
        group = _group(f"group {number}", given, rule_keys)
        if "use_muon" in group:
            checks.flag(f"group {number}: use_muon", group["use_muon"])
        options = {key: group.pop(key) for key in rule_keys if key in group}
        marked.update({id(param): options for param in group.get("params", ())})
        if group.get("params") or "order_params" in group:
            groups.append(group)
    if not any("params" in group for group in groups):
        raise ValueError("params is empty: no group holds a parameter")
    return groups, marked


def _group(label: str, given: dict[str, Any], rule_keys: Collection[str]) -> dict[str, Any]:
    known = (*_GROUP_KEYS, *rule_keys)
    for key in given:
        if key not in known:
            hint = checks.nearest(str(key), known) or f"; use {', '.join(known)}"
            raise ValueError(f"{label}: unknown key {key!r}{hint}")
    group = dict(given)
    if "order_params" in group:
        return {**group, "order_params": _distinct(group["order_params"])}
    if "params" not in group:
        raise ValueError(f"{label} has no key 'params'")
    if group.get("grad_centralization"):
        raise ValueError(f"{label}: grad_centralization is not supported")
    group["params"] = _distinct(group["params"])
    if "lr" in group:
        group["lr"] = rate(f"{label}: lr", group["lr"])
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
