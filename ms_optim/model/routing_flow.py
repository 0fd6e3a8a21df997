"""How data flows through a network's weights, read from the source of its `construct` methods.

An optimizer is built before any input exists, so the network cannot be run. Reading is enough to
tell the two things that a layer's class does not: whether its result leaves the network without
passing another layer, and whether a bare Parameter is multiplied as a matrix, added or looked up.
Both branches of every `if` are followed, and of the network's code only properties run.
"""

import ast
import functools
import inspect
import operator
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from . import routing_layers as layers

_CONTAINERS = (nn.CellList, nn.SequentialCell)
_DICTS = (dict, nn.CellDict)
_METADATA = ("shape", "dtype", "ndim", "size", "len")
_LOOKUP = re.compile(r"gather.*|embedding.*|index_?select|take")
_ELEMENTWISE = re.compile(r"(bias_?)?add|sub|mul(tiply)?|(con)?cat|stack")
_PURE: dict[Any, Any] = {
    **{function.__name__: function for function in (enumerate, len, range, reversed, getattr)},
    ast.Add: operator.add,
    ast.Sub: operator.sub,
}
_MAX_ITERATIONS = 512
_UNKNOWN: Any = object()


@dataclass(frozen=True)
class Value:
    """What an expression holds. A weight is given by its id."""

    inputs: bool = False  # the function's arguments, which have passed no layer
    results: frozenset[int] = frozenset()  # the results of these weights' layers
    weights: frozenset[int] = frozenset()  # these weights themselves, perhaps cast or reshaped

    def __or__(self, other: "Value") -> "Value":
        return Value(
            self.inputs or other.inputs, self.results | other.results, self.weights | other.weights
        )

    @property
    def data(self) -> "Value":
        return Value(self.inputs, self.results)

    @property
    def has_data(self) -> bool:
        return self.inputs or bool(self.results)


@dataclass(frozen=True)
class Effect:
    """What a call does, whatever its arguments."""

    returns: Value = Value(inputs=True)
    feeds_a_layer: bool = False  # with its arguments


class Flow:
    """The flow through `network`. Each attribute is a set of Parameters' ids.

    Attributes:
        applied: Weights that act on data as a layer's do.
        hidden: Those whose result goes on into a layer, a norm or a residual stream.
        last: Those whose result leaves the network, and is not hidden.
        unread: Those of Cells whose source told nothing, so that their order is a guess.
        looked_up: Matrices that data indexes.
        elementwise: Weights that are added to data, scale it or are joined to it.
        rejoined: Those whose result is combined with data that went around their layer.
    """

    def __init__(self, network: nn.Cell) -> None:
        self.applied: set[int] = set()
        self.hidden: set[int] = set()
        self.unread: set[int] = set()
        self.looked_up: set[int] = set()
        self.elementwise: set[int] = set()
        self.rejoined: set[int] = set()
        self.shapes = {id(param): param.shape for param in network.get_parameters()}
        self._effects: dict[Any, Effect] = {}
        self._blocks = {
            id(block)
            for _, cell in network.cells_and_names()
            if isinstance(cell, _CONTAINERS)
            for block in cell.cells()
        }
        self.last = self.effect(network).returns.results - self.hidden

    def effect(self, callee: Any) -> Effect:
        """Of calling a Cell, or a method of one."""
        is_cell = isinstance(callee, nn.Cell)
        if not is_cell and not inspect.ismethod(callee):
            return Effect()
        key = id(callee) if is_cell else (id(callee.__self__), callee.__func__)
        if key not in self._effects:
            self._effects[key] = Effect()  # for a method that calls itself
            self._effects[key] = self._of_cell(callee) if is_cell else self._read(callee)
        return self._effects[key]

    def _of_cell(self, cell: nn.Cell) -> Effect:
        if layers.is_norm(cell):
            return Effect(feeds_a_layer=True)
        if isinstance(cell, layers.STOCK):
            return self._layer(param for param in cell.get_parameters() if param.ndim > 1)
        if isinstance(cell, _CONTAINERS):
            return self._in_order(cell)
        matrices = {id(p) for p in cell.get_parameters() if not layers.is_vector(p)}
        effect = self._read(cell.construct)
        seen = (self.applied, self.elementwise, effect.returns.weights)
        if matrices and all(matrices.isdisjoint(some) for some in seen):
            effect = self._in_order(cell)  # there is no source, or it hides what it calls
            self.unread |= matrices
        if id(cell) in self._blocks and effect.returns.inputs and effect.feeds_a_layer:
            self.hidden |= effect.returns.results & self.rejoined  # a residual block
        return effect

    def _layer(self, weights: Iterable[Parameter]) -> Effect:
        ids = frozenset(map(id, weights))
        self.applied |= ids
        return Effect(Value(results=ids), feeds_a_layer=True)

    def _in_order(self, cell: nn.Cell) -> Effect:
        """As if the cell's own matrices and then its children ran in the order of declaration."""
        frame, value = _Frame(self, {}), Value(inputs=True)
        for param in cell.get_parameters(expand=False):
            if not layers.is_vector(param):
                value = frame.call(self._layer([param]), value)
        for child in cell.cells():
            value = frame.call(self.effect(child), value)
        return Effect(value, frame.feeds_a_layer)

    def _read(self, method: Any) -> Effect:
        definition = _definition(method.__func__) if inspect.ismethod(method) else None
        if definition is None:
            return Effect()
        names = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        frame = _Frame(self, {names[0]: method.__self__, "super": _parent(method)})
        frame.values = dict.fromkeys(names[1:], Value(inputs=True))
        frame.run(definition.body)
        return Effect(frame.returns, frame.feeds_a_layer)


@functools.lru_cache(maxsize=1024)
def _definition(function: Any) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return node if isinstance(node, ast.FunctionDef) else None


def _parent(method: Any) -> Any:
    """What `super()` is in `method`."""
    for kind in type(method.__self__).__mro__:
        if vars(kind).get(method.__name__) is method.__func__:
            return super(kind, method.__self__)
    return _UNKNOWN


class _Frame:
    """One reading of a function. `objects` has the variables that are known without any input."""

    def __init__(self, flow: Flow, objects: dict[str, Any]) -> None:
        self.flow, self.objects = flow, objects
        self.values: dict[str, Value] = {}
        self.returns = Value()
        self.feeds_a_layer = False

    def run(self, body: list[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.Assign(targets, value):
                    found = self.value(value), self.known(value)
                    for target in targets:
                        self.assign(target, *found)
                case ast.AnnAssign(target, _, value) if value:
                    self.assign(target, self.value(value), self.known(value))
                case ast.AugAssign(target, op, value):
                    result = ast.BinOp(target, op, value)
                    self.assign(target, self.value(result), self.known(result))
                case ast.Return(value) if value:
                    self.returns |= self.value(value)
                case ast.If(_, chosen, other):
                    before = dict(self.values)
                    self.run(chosen)
                    after, self.values = self.values, before
                    self.run(other)
                    for name, held in after.items():
                        self.values[name] = self.values.get(name, Value()) | held
                case ast.For(target, items, inner):
                    if self.known(items) is _UNKNOWN:
                        self.forget_counters(node)
                    for _ in self.iterate(target, items):
                        self.run(inner)
                case ast.While(body=inner):
                    self.forget_counters(node)
                    self.run(inner)
                case ast.With(body=inner) | ast.Try(body=inner):
                    self.run(inner)
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "extend")) as call):
                    self.values[name] = self.value(call)
                case ast.Expr(value):
                    self.value(value)

    def assign(self, target: ast.expr, value: Value, known: Any = _UNKNOWN) -> None:
        match target:
            case ast.Name(name):
                self.values[name], self.objects[name] = value, known
            case ast.Tuple(parts) | ast.List(parts):
                fits = isinstance(known, tuple) and len(known) == len(parts)
                for part, item in zip(parts, known if fits else [_UNKNOWN] * len(parts)):
                    self.assign(part, value, item)
            case ast.Subscript(ast.Name(name)):
                self.values[name] = self.values.get(name, Value()) | value

    def forget_counters(self, loop: ast.stmt) -> None:
        """A loop of unknown length is read once, for any values of the variables that it sets."""
        for node in ast.walk(loop):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.objects.pop(node.id, None)

    def iterate(self, target: ast.expr, items: ast.expr) -> Iterable[None]:
        known, value = self.known(items), self.value(items)
        listed = isinstance(known, (list, tuple, range, enumerate, zip, reversed, *_CONTAINERS))
        for item in islice(known, _MAX_ITERATIONS) if listed else [_UNKNOWN]:
            self.assign(target, value, item)
            yield

    def known(self, node: ast.expr | None) -> Any:
        """The object that `node` stands for, if the network's attributes alone decide it."""
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.objects.get(name, _UNKNOWN)
            case ast.Attribute(owner, name) if isinstance(
                cell := self.known(owner), nn.Cell | super
            ):
                return _attempt(getattr, cell, name)
            case ast.Subscript(owner, index):
                items = self.known(owner)
                if isinstance(items, (list, tuple, *_DICTS, *_CONTAINERS)):
                    # A slice of a container would be a new Cell, which renames the Parameters.
                    items = list(items) if isinstance(items, _CONTAINERS) else items
                    return _attempt(operator.getitem, items, self.known(index))
            case ast.Slice(lower, upper, step):
                return _attempt(slice, *map(self.known, (lower, upper, step)))
            case ast.Call(ast.Attribute(owner, "items" | "values" as view), []):
                if isinstance(items := self.known(owner), _DICTS):
                    return list(getattr(items, view)())
            case ast.Call(ast.Name("super")):
                return self.objects["super"]
            case ast.Call(ast.Name("zip"), args):  # of layers and of data, usually
                columns = map(self.known, args)
                unknown = [_UNKNOWN] * _MAX_ITERATIONS
                lists = [c if isinstance(c, (list, *_CONTAINERS)) else unknown for c in columns]
                return _UNKNOWN if all(c is unknown for c in lists) else zip(*lists)
            case ast.Call(ast.Name(name), args) if name in _PURE:
                given = list(map(self.known, args))
                if not any(isinstance(item, Tensor) for item in given):  # it would run operators
                    return _attempt(_PURE[name], *given)
            case ast.BinOp(left, op, right) if type(op) in _PURE:
                return _arithmetic(_PURE[type(op)], self.known(left), self.known(right))
            case ast.UnaryOp(ast.USub(), operand):
                return _arithmetic(operator.neg, self.known(operand))
        return _UNKNOWN

    def value(self, node: Any) -> Value:
        if isinstance(param := self.known(node), Parameter):
            return Value() if layers.is_vector(param) else Value(weights=frozenset([id(param)]))
        match node:
            case ast.Name(name):
                return self.values.get(name, Value())
            case ast.Attribute(_, name) if name in _METADATA:
                return Value()
            case ast.Call(function, args, keywords):
                operands = self._union([*args, *keywords])
                wraps = len(args) > 1 and operands.has_data and self.known(function) is _UNKNOWN
                if wraps and _is_layer(self.known(args[0])):
                    function = args[0]  # as in recompute(block, x)
                return self._call(function, operands)
            case ast.BinOp(left, op, right):
                name = "matmul" if isinstance(op, ast.MatMult) else "add"
                return self._operate(name, self._union([left, right]))
            case ast.Subscript(owner, index):
                indexed = self.value(owner)
                if indexed.weights:
                    return self._operate("gather", indexed | self.value(index).data)
                return indexed
            case (
                ast.ListComp(item, [loop])
                | ast.GeneratorExp(item, [loop])
                | ast.DictComp(_, item, [loop])
            ):
                return self._union(item for _ in self.iterate(loop.target, loop.iter))
        return self._union(ast.iter_child_nodes(node))

    def call(self, effect: Effect, arguments: Value) -> Value:
        if effect.feeds_a_layer:
            self.flow.hidden |= arguments.results
            self.feeds_a_layer |= arguments.inputs
        own = Value(results=effect.returns.results, weights=effect.returns.weights)
        return own | arguments if effect.returns.inputs else own

    def _union(self, nodes: Iterable[Any]) -> Value:
        return functools.reduce(operator.or_, map(self.value, nodes), Value())

    def _call(self, function: ast.expr, arguments: Value) -> Value:
        callee = self.known(function)
        if isinstance(getattr(callee, "__self__", callee), nn.Cell):
            effect = self.flow.effect(callee)
            if arguments.weights and arguments.has_data and not effect.feeds_a_layer:
                return self._operate("matmul", arguments)  # a head that is handed its table, say
            if isinstance(callee, layers.STOCK):
                self.flow.elementwise |= arguments.weights  # learned queries or prompts
            return self.call(effect, arguments.data if effect.feeds_a_layer else arguments)
        if isinstance(function, ast.Subscript):
            choices = self.known(function.value)
            choices = list(choices.values()) if isinstance(choices, _DICTS) else choices
            if isinstance(choices, (list, *_CONTAINERS)):
                cells = (cell for cell in choices if isinstance(cell, nn.Cell))
                results = (self.call(self.flow.effect(cell), arguments) for cell in cells)
                return functools.reduce(operator.or_, results, Value())
        if isinstance(callee, ops.Primitive):
            return self._operate(callee.name, arguments)
        named = function.func if isinstance(function, ast.Call) else function  # ops.Add()(x, y)
        name = getattr(named, "attr", getattr(named, "id", ""))
        receiver = self.value(function.value) if isinstance(function, ast.Attribute) else Value()
        return self._operate(name, arguments | receiver)

    def _operate(self, name: str, operands: Value) -> Value:
        """An operator that is no Cell. What is not known to be anything else is a product."""
        name, weights = name.lower(), operands.weights
        if name in _METADATA:
            return Value()
        if operands.inputs and _ELEMENTWISE.fullmatch(name):
            self.flow.rejoined |= operands.results
        if not (weights and operands.has_data):
            return operands
        if _ELEMENTWISE.fullmatch(name):
            self.flow.elementwise |= weights
            return operands.data
        if _LOOKUP.fullmatch(name):  # of more than two dimensions, it may be choosing experts
            self.flow.looked_up |= {w for w in weights if len(self.flow.shapes.get(w, ())) == 2}
        self.flow.applied |= weights
        return self.call(Effect(Value(results=weights), feeds_a_layer=True), operands.data)


def _is_layer(known: Any) -> bool:
    return isinstance(known, nn.Cell) and not isinstance(known, nn.CellList)


def _attempt(function: Any, *arguments: Any) -> Any:
    if any(argument is _UNKNOWN for argument in arguments):
        return _UNKNOWN
    try:
        return function(*arguments)
    except Exception:  # in a branch that is not taken, anything may fail
        return _UNKNOWN


def _arithmetic(function: Any, *operands: Any) -> Any:
    return function(*operands) if all(isinstance(x, int) for x in operands) else _UNKNOWN
