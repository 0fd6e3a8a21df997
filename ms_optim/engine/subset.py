"""Carrying rules out in stock operators, on some of the parameters."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from .. import aclnn
from ..parallel import on_cpu
from ..tensors import cast, store, widen
from ..tuples import each, pick
from . import fused
from .plan import Entry
from .rule import Tensors
from .settings import Settings
from .state import State


@ms.jit_class
class Subset:
    """Holds what belongs to these entries, in tuples to map over.

    `values` is the result of the settings, with a zero after it for what gets no decay. `factor`
    multiplies the gradients, unless it is None. Nothing starts before `after` exists: an Ascend
    runs a graph breadth first, and would otherwise hold all parameters' temporaries at once.
    """

    def __init__(self, entries: Sequence[Entry], state: State, settings: Settings) -> None:
        self.indices = tuple(entry.index for entry in entries)
        self.on_cpu, self.rules = on_cpu(), tuple(entry.rule for entry in entries)
        self.labels = tuple(f"{entry.name}: the rule {entry.rule_name}" for entry in entries)
        self.weights = tuple(state.weights[index] for index in self.indices)
        self.masters = tuple(state.masters[index] for index in self.indices)
        self.mastered = tuple(a is not b for a, b in zip(self.weights, self.masters))
        self.states = tuple(state.moments[index] for index in self.indices)
        self.fused = tuple(fused.is_fused(entry, state) for entry in entries)
        self.rates = tuple(settings.rates[index] for index in self.indices)
        self.decays = tuple(
            settings.decays[entry.index] if entry.decays else settings.count for entry in entries
        )

    def update(self, grads: Tensors, values: Tensors, step: Any, factor: Any, after: Any) -> Any:
        """The whole step of rules that need no matrices."""
        settings = pick(values, self.rates), pick(values, self.decays)
        targets = self.fused, self.mastered, self.weights, self.masters, self.states
        one = ops.partial(_update, self.on_cpu, step, factor, after)
        return each(one, self.rules, self.labels, grads, *settings, *targets)

    def directions(self, grads: Tensors, step: Tensor, factor: Any, after: Any) -> Tensors:
        """The first stage of matrix rules. It advances their state."""
        one = ops.partial(_direction, self.on_cpu, step, factor, after)
        return each(one, self.rules, self.labels, grads, self.states)

    def apply(self, updates: Tensors, scales: Any, values: Tensors, after: Any) -> Tensors:
        """Their last stage."""
        settings = pick(values, self.rates), pick(values, self.decays)
        targets = self.mastered, self.weights, self.masters
        one = ops.partial(_apply, self.on_cpu, after)
        return each(one, self.rules, self.labels, updates, scales, *settings, *targets)


def _update(
    on_cpu: bool,
    step: Tensor,
    factor: Tensor | None,
    after: Tensor,
    rule: Any,
    label: str,
    grad: Tensor,
    rate: Tensor,
    decay: Tensor,
    is_fused: bool,
    mastered: bool,
    weight: Parameter,
    master: Parameter,
    state: tuple[Parameter, ...],
) -> Tensor:
    g = scaled(factor, ops.depend(grad, after))
    if is_fused and not mastered:
        return fused.update(rule, weight, g, state, rate, decay, step)
    p = read(after, mastered, weight, master)
    if is_fused:
        g = ops.depend(g, aclnn.assign(master, p))
        return store(on_cpu, weight, fused.update(rule, master, g, state, rate, decay, step))
    result = rule.update(p, g, _widened(state), rate, decay, step)
    return write(on_cpu, mastered, weight, master, _kept(on_cpu, label, result, weight, state))


def _direction(
    on_cpu: bool, step: Any, factor: Any, after: Any, rule: Any, label: str, grad: Any, state: Any
) -> Tensor:
    g = scaled(factor, ops.depend(grad, after))
    return _kept(on_cpu, label, rule.direction(g, _widened(state), step), grad, state)


def _apply(
    on_cpu: bool,
    after: Tensor,
    rule: Any,
    label: str,
    update: Tensor,
    scale: float,
    rate: Tensor,
    decay: Tensor,
    mastered: bool,
    weight: Parameter,
    master: Parameter,
) -> Tensor:
    p = read(after, mastered, weight, master)
    p = rule.apply(p, widen(update), rate * scale, rate * decay)
    check_shapes(label, "a weight", shape_of(p), weight.shape)
    return write(on_cpu, mastered, weight, master, p)


def scaled(factor: Tensor | None, grad: Tensor) -> Tensor:
    """A gradient in float32, times `factor` if there is one."""
    return widen(grad) if factor is None else widen(grad) * factor


def _widened(state: tuple[Parameter, ...]) -> Tensors:
    return each(widen, state) if state else ()


def _kept(on_cpu: bool, label: str, result: Any, like: Tensor, state: Any) -> Tensor:
    """Check a rule's pair of a Tensor and the new state, store the state, and give the Tensor."""
    _check_pair(label, _is_sequence(result) and len(result) == 2)
    value, new = result
    _check_pair(label, _is_sequence(new))
    check_shapes(label, "a weight or direction", shape_of(value), like.shape)
    _check_count(label, len(new), len(state))
    if not state:
        return value
    check_shapes(label, "state", each(shape_of, tuple(new)), each(shape_of, state))
    value, new = _read_now(value), each(_read_now, tuple(new))
    return ops.depend(value, each(ops.partial(store, on_cpu), state, new))


def _read_now(value: Tensor) -> Tensor:
    """An old state that a rule hands on is still its Parameter, which is about to be written."""
    # A copy that the compiler does not simplify away, as it does x · 1.
    return ops.maximum(value, value) if isinstance(value, Parameter) else value


def shape_of(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) else "no Tensor"


def _is_sequence(value: Any) -> bool:
    # The compiler links all uses of equal tuples, at a cost that grows with their square.
    return isinstance(value, tuple) or isinstance(value, list)  # noqa: SIM101


@ops.constexpr(reuse_result=False)
def check_shapes(label: str, what: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise ValueError(f"{label} returns {what} of shape {found}, not {wanted}")


@ops.constexpr(reuse_result=False)
def _check_pair(label: str, is_pair: bool) -> None:
    if not is_pair:
        raise TypeError(f"{label} must return a Tensor and a tuple of states")


@ops.constexpr(reuse_result=False)
def _check_count(label: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise ValueError(f"{label} returns {found} states for its {wanted} slots")


def read(after: Tensor, mastered: bool, weight: Parameter, master: Parameter) -> Tensor:
    """The float32 weight. Where the master no longer rounds to it, someone has set the weight."""
    # Its value, since MindSpore copies a Parameter that is loaded in two places.
    weight = ops.depend(weight.value(), after)
    if not mastered:
        return widen(weight)
    seen, rounded = weight.astype(ms.float32), master.astype(weight.dtype)
    # MindSpore drops a cast to float16 and back, and on CPU cannot compare bfloat16.
    same = rounded == weight if weight.dtype == ms.float16 else rounded.astype(ms.float32) == seen
    return ops.select(same, master, seen)


def write(on_cpu: bool, mastered: bool, weight: Parameter, master: Parameter, value: Any) -> Tensor:
    done = store(on_cpu, weight, value)
    # Through `depend`, because MindSpore can lose a side effect whose result is not returned.
    return ops.depend(aclnn.assign(master, cast(ms.float32, value)), done) if mastered else done
