"""Carrying rules out in stock operators, on some of the parameters."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from .. import aclnn
from ..parallel import on_cpu
from ..tensors import cast, store, widen
from ..tuples import each, pick
from . import fused
from .plan import Entry
from .rule import Tensors
from .settings import Settings
from .stacking import find_stacks
from .state import State


@ms.jit_class
class Subset:
    """Updates these entries: small ones that are alike in stacks, and the others one by one.

    `values` is the result of the settings, with a zero after it for what gets no decay. `factor`
    multiplies the gradients, unless it is None. Nothing starts before `after` exists: an Ascend
    runs a graph breadth first, and would otherwise hold all parameters' temporaries at once.
    """

    def __init__(self, entries: Sequence[Entry], state: State, settings: Settings) -> None:
        self.indices = tuple(entry.index for entry in entries)
        keys = [None if fused.is_fused(e, state) else _places(e, settings) for e in entries]
        stacks = find_stacks(entries, keys)
        stacked = [n for stack in stacks for n in stack]
        alone = sorted(set(range(len(entries))) - set(stacked))
        self.positions = tuple(tuple(own) for own in (alone, *stacks) if own)
        kinds = [_Separate] * bool(alone) + [_Stack] * len(stacks)
        self.parts = tuple(
            kind([entries[n] for n in own], state, settings)
            for kind, own in zip(kinds, self.positions)
        )
        self.order = tuple(np.argsort(alone + stacked).tolist())

    def update(self, grads: Tensors, values: Tensors, step: Any, factor: Any, after: Any) -> Any:
        """The whole step of rules that need no matrices."""
        done: Tensors = ()
        for part, own in zip(self.parts, self.positions):
            done = done + part.update(pick(grads, own), values, step, factor, after)
        return done

    def directions(self, grads: Tensors, step: Tensor, factor: Any, after: Any) -> Tensors:
        """The first stage of matrix rules. It advances their state."""
        found: Tensors = ()
        for part, own in zip(self.parts, self.positions):
            found = found + part.directions(pick(grads, own), step, factor, after)
        return pick(found, self.order)

    def apply(self, updates: Tensors, scales: Any, values: Tensors, after: Any) -> Tensors:
        """Their last stage."""
        done: Tensors = ()
        for part, own in zip(self.parts, self.positions):
            done = done + part.apply(pick(updates, own), pick(scales, own), values, after)
        return done


def _places(entry: Entry, settings: Settings) -> tuple[int, int]:
    """Where its rate and its decay are among the values."""
    decay = settings.decays[entry.index] if entry.decays else settings.count
    return settings.rates[entry.index], decay


@ms.jit_class
class _Separate:
    """A `Subset` whose rules see one parameter at a time."""

    def __init__(self, entries: Sequence[Entry], state: State, settings: Settings) -> None:
        self.on_cpu, self.rules = on_cpu(), tuple(entry.rule for entry in entries)
        self.labels = tuple(f"{entry.name}: the rule {entry.rule_name}" for entry in entries)
        self.weights = tuple(state.weights[entry.index] for entry in entries)
        self.masters = tuple(state.masters[entry.index] for entry in entries)
        self.mastered = tuple(a is not b for a, b in zip(self.weights, self.masters))
        self.states = tuple(state.moments[entry.index] for entry in entries)
        self.fused = tuple(fused.is_fused(entry, state) for entry in entries)
        self.rates, self.decays = zip(*(_places(entry, settings) for entry in entries))

    def update(self, grads: Tensors, values: Tensors, step: Any, factor: Any, after: Any) -> Any:
        settings = pick(values, self.rates), pick(values, self.decays)
        targets = self.fused, self.mastered, self.weights, self.masters, self.states
        one = ops.partial(_update, self.on_cpu, step, factor, after)
        return each(one, self.rules, self.labels, grads, *settings, *targets)

    def directions(self, grads: Tensors, step: Tensor, factor: Any, after: Any) -> Tensors:
        one = ops.partial(_direction, self.on_cpu, step, factor, after)
        return each(one, self.rules, self.labels, grads, self.states)

    def apply(self, updates: Tensors, scales: Any, values: Tensors, after: Any) -> Tensors:
        settings = pick(values, self.rates), pick(values, self.decays)
        targets = self.mastered, self.weights, self.masters
        one = ops.partial(_apply, self.on_cpu, after)
        return each(one, self.rules, self.labels, updates, scales, *settings, *targets)


@ms.jit_class
class _Stack(_Separate):
    """One whose parameters are alike, and are joined along their first axis."""

    def __init__(self, entries: Sequence[Entry], state: State, settings: Settings) -> None:
        super().__init__(entries, state, settings)
        self.rule, self.count, self.slots = self.rules[0], len(entries), tuple(zip(*self.states))

    def update(self, grads: Tensors, values: Tensors, step: Any, factor: Any, after: Any) -> Any:
        g, rate, decay = scaled(factor, _joined(after, grads)), self.rates[0], self.decays[0]
        state = self.joined_state(after)
        p, state = self.rule.update(
            self.joined_weights(after), g, state, values[rate], values[decay], step
        )
        return self.set_weights(self.keep(p, state))

    def directions(self, grads: Tensors, step: Tensor, factor: Any, after: Any) -> Tensors:
        state = self.joined_state(after)
        x, state = self.rule.direction(scaled(factor, _joined(after, grads)), state, step)
        return aclnn.split(self.keep(x, state), 0, self.count)

    def apply(self, updates: Tensors, scales: Any, values: Tensors, after: Any) -> Tensors:
        x, rate, decay = _joined(after, updates), values[self.rates[0]], values[self.decays[0]]
        return self.set_weights(
            self.rule.apply(self.joined_weights(after), x, rate * scales[0], rate * decay)
        )

    def joined_weights(self, after: Tensor) -> Tensor:
        return ops.concat(each(ops.partial(read, after), self.mastered, self.weights, self.masters))

    def joined_state(self, after: Tensor) -> Tensors:
        # Under a Map, the compiler takes the second slot's values for unused, and drops them.
        state: Tensors = ()
        for slot in self.slots:
            state = state + (_joined(after, slot),)
        return state

    def set_weights(self, p: Tensor) -> Tensors:
        targets = self.mastered, self.weights, self.masters
        return each(ops.partial(write, self.on_cpu), *targets, aclnn.split(p, 0, self.count))

    def keep(self, value: Tensor, state: Tensors) -> Tensor:
        for slot, joined in zip(self.slots, state):
            parts = aclnn.split(joined, 0, self.count)
            value = ops.depend(value, each(ops.partial(store, self.on_cpu), slot, parts))
        return value


def _joined(after: Tensor, tensors: Tensors) -> Tensor:
    return ops.concat(each(ops.partial(_widened_after, after), tensors))


def _widened_after(after: Tensor, value: Tensor) -> Tensor:
    return widen(ops.depend(value, after))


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
