"""The first half of a step: from a batch to the network's outputs, its loss and the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mindspore as ms
from mindspore import ParameterTuple, Tensor, nn, ops
from mindspore.graph._parse import parser
from mindspore.graph._parse.resources import convert_class_to_function_map


class Objective(nn.Cell):
    """`objective(*inputs)` gives the float32 loss and whatever the network returned.

    The first input is a tuple that names the last few others, which are passed as keywords:
    MindSpore cannot pass keywords through a gradient.
    """

    def __init__(self, network: nn.Cell, loss_keys: tuple[str | int, ...] | None) -> None:
        super().__init__(auto_prefix=False)
        self.network = network
        self.loss_keys = loss_keys

    def construct(self, names: tuple[str, ...], *inputs: Any) -> tuple[Tensor, Any]:
        outputs = call(self.network, names, inputs)
        return self.loss_of(outputs), outputs

    def loss_of(self, outputs: Any) -> Tensor:
        """Graph code: the sum of the losses among `outputs`."""
        if isinstance(outputs, dict):
            keys = _check_keys(self.loss_keys or ("loss",), tuple(outputs.keys()))
        elif isinstance(outputs, (tuple, list)):
            keys = _check_keys(self.loss_keys or (0,), tuple(range(len(outputs))))
        else:
            _check_single(self.loss_keys)
            return _as_loss(outputs)
        loss = _as_loss(outputs[keys[0]])
        for key in keys[1:]:
            loss = loss + _as_loss(outputs[key])
        return loss


class Gradients(nn.Cell):
    """`gradients(scale, *inputs)` gives the loss, the outputs, and the gradients of scale·loss."""

    def __init__(self, objective: Objective, weights: ParameterTuple) -> None:
        super().__init__(auto_prefix=False)
        self.scaled = _Scaled(objective)
        self.differentiate = ms.value_and_grad(self.scaled, None, weights, has_aux=True)

    def construct(self, scale: Tensor, *inputs: Any) -> tuple[Tensor, Any, tuple[Tensor, ...]]:
        values, grads = self.differentiate(scale, *inputs)
        return values[1], values[2], grads


class _Scaled(nn.Cell):
    def __init__(self, objective: Objective) -> None:
        super().__init__(auto_prefix=False)
        self.objective = objective

    def construct(self, scale: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Any]:
        loss, outputs = self.objective(*inputs)
        return loss * scale, loss, outputs


def call(network: nn.Cell, names: tuple[str, ...], inputs: tuple[Any, ...]) -> Any:
    """Graph code: call `network`, with the last inputs as the keywords `names`."""
    if not names:
        return network(*inputs)
    positional = len(inputs) - len(names)
    keywords = {}
    for index, name in enumerate(names):
        keywords[name] = inputs[positional + index]
    return network(*inputs[:positional], **keywords)


def pack(outputs: Any) -> tuple[Any, Any]:
    """Graph code: split a dict of tensors, which would leave a graph through the interpreter."""
    if not isinstance(outputs, dict):
        return False, outputs
    keys, values = (), ()  # type: tuple[Any, ...], tuple[Any, ...]
    for key, value in outputs.items():
        if not isinstance(value, Tensor):
            return False, outputs
        keys, values = keys + (key,), values + (value,)
    return keys, values


def unpack(keys: Any, values: Any) -> Any:
    """Undo `pack`."""
    return values if keys is False else dict(zip(keys, values))


@contextmanager
def differentiable_dicts() -> Iterator[None]:
    """Compile `dict(loss=loss)` as `{"loss": loss}`.

    MindSpore hands the call to the interpreter, and every gradient through it is then zero.
    """
    interpreted = parser._unsupported_python_builtin_type
    parser._unsupported_python_builtin_type = tuple(x for x in interpreted if x is not dict)
    ours = dict in interpreted
    convert_class_to_function_map["class 'dict'"] = _dict
    try:
        yield
    finally:
        parser._unsupported_python_builtin_type = interpreted
        if ours:
            del convert_class_to_function_map["class 'dict'"]


def _dict(*sources: Any, **keywords: Any) -> dict[Any, Any]:
    result = {}
    for source in sources + (keywords,):
        for key, value in source.items() if isinstance(source, dict) else source:
            result[key] = value
    return result


def _as_loss(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError("the network's loss must be a Tensor")
    return value.astype(ms.float32)


@ops.constexpr
def _check_keys(wanted: tuple[Any, ...], present: Any) -> tuple[Any, ...]:
    for key in wanted:
        if key not in present:
            raise ValueError(
                f"the loss key {key!r} is not among the network's outputs, {list(present)}; "
                "set loss_keys"
            )
    return wanted


@ops.constexpr
def _check_single(wanted: tuple[Any, ...] | None) -> bool:
    if wanted not in (None, ("loss",), (0,)):
        raise ValueError(f"loss_keys is {list(wanted or ())}, but the network returns one value")
    return True
