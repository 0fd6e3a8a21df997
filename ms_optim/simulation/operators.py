"""MindSpore's operators in NumPy. Each takes the node's inputs in the order that MindIR has them.

The interpreter then rounds each result to its declared type.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .program import Node


class UnknownOperatorError(NotImplementedError):
    """The program holds an operator that the simulation cannot carry out."""

    def __init__(self, what: Any) -> None:
        if isinstance(what, Node):
            what = f"the simulation does not know the operator {what.kind}, in {what.scope}"
        super().__init__(what)


def _wide(x: Any) -> Any:
    """Devices sum half-precision numbers in float32."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _product(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a = a.swapaxes(-1, -2) if transpose_a else a
    return _wide(a) @ _wide(b.swapaxes(-1, -2) if transpose_b else b)


def _product_and_sum(x: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return beta * _wide(x) + alpha * _product(a, b)


def _in_steps(rounded: Any, x: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """Baddbmm on Atlas A2 and A3: two multiples, a product and a sum, and each is rounded."""
    return _wide(rounded(beta * _wide(x))) + rounded(alpha * _wide(rounded(_product(a, b))))


def _adamw(p: Any, m: Any, v: Any, largest: Any, g: Any, done: Any, *settings: Any) -> Any:
    """MindSpore's fused AdamW, which works in place."""
    rate, beta1, beta2, decay, eps, amsgrad, maximize = settings[:7]
    g, step = -g if maximize else g, done.item() + 1
    m[...], v[...] = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    if amsgrad:
        np.maximum(largest, v, out=largest)
    root = np.sqrt((largest if amsgrad else v) / (1 - beta2**step)) + eps
    p[...] = p * (1 - rate * decay) - rate / (1 - beta1**step) * m / root
    return p, m, v


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, keep: bool = False, *_: Any) -> Any:
        axes = tuple(np.atleast_1d(axis)) if axis is not None and np.size(axis) else None
        return function(_wide(x), axes, keepdims=bool(keep))

    return reduce


def _sum(x: Any, axis: Any, keep: bool, skip_if_no_axis: bool = False) -> Any:
    return x if skip_if_no_axis and not np.size(axis) else _reduction(np.sum)(x, axis, keep)


def _norm(x: Any, order: Any, axis: Any, keep: bool, *_: Any) -> Any:
    if order == math.inf:
        return _reduction(np.max)(np.abs(x), axis, keep)
    order = 2 if order is None else order
    return _reduction(np.sum)(np.abs(_wide(x)) ** order, axis, keep) ** (1 / order)


def _strided_slice(x: Any, begin: Any, end: Any, strides: Any, *masks: int) -> Any:
    from_start, to_end, ellipsis, new_axis, shrink = masks or (0,) * 5
    index: list[Any] = []
    for axis, (first, last, stride) in enumerate(zip(begin, end, strides)):
        bit = 1 << axis
        if (ellipsis | new_axis | shrink) & bit:
            index.append(... if ellipsis & bit else None if new_axis & bit else first)
        else:
            start, stop = None if from_start & bit else first, None if to_end & bit else last
            index.append(slice(start, stop, stride))
    return x[tuple(index)]


def _slice(x: Any, begin: Any, sizes: Any) -> Any:
    return x[tuple(slice(b, None if n < 0 else b + n) for b, n in zip(begin, sizes))]


def _along(x: Any, axis: int, index: Any) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def _narrow(x: Any, axis: int, start: int, length: int) -> Any:
    start %= max(x.shape[axis], 1)
    return _along(x, axis, slice(start, start + length))


def _split_every(x: Any, length: int, axis: int) -> Any:
    return tuple(np.split(x, range(length, x.shape[axis], length), axis))


def _gather(x: Any, indices: Any, axis: Any, batch_dims: int = 0) -> Any:
    if batch_dims:
        raise UnknownOperatorError("the simulation does not know Gather with batch_dims")
    return np.take(x, indices, int(np.reshape(axis, ())))


def _pad(x: Any, widths: Any, value: Any = 0) -> Any:
    pairs = np.reshape(widths, (-1, 2))[::-1].tolist()  # they start at the last axis
    return np.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=value or 0)


def _softmax(x: Any, axis: Any) -> Any:
    powers = np.exp(_wide(x) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _sort(x: Any, axis: int, descending: bool, *_: Any) -> Any:
    order = np.argsort(-x if descending else x, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


def _svd(x: Any, full_matrices: bool, *_: Any) -> Any:
    left, values, right = np.linalg.svd(x, full_matrices)
    return values, left, right.swapaxes(-1, -2)


def _first(x: Any, *_: Any) -> Any:
    return x


def _by_name(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: function for names, function in table.items() for name in names.split()}


# These launch nothing on a device.
BOOKKEEPING = _by_name(
    {
        "MakeTuple make_tuple MakeList make_list": lambda *items: items,
        "TupleGetItem ListGetItem": operator.getitem,
        "Depend StopGradient": _first,
        "Load": np.copy,  # it gives the Parameter's value of this moment
        "UpdateState": lambda: None,
    }
)
# These only give their input another shape.
RESHAPES = _by_name(
    {"Reshape View ExpandDims ExpandDimsView Squeeze Flatten FlattenExt ViewAs": _first}
)
# These give one number or their input, for the whole of the declared shape.
FILLS = _by_name(
    {
        "Zeros ZerosLike ZerosLikeExt NewZeros": lambda *_: 0,
        "Ones OnesLike OnesLikeExt NewOnes": lambda *_: 1,
        "FillV2 FillScalar FillTensor FullLike": lambda like, value, *_: value,
        "BroadcastTo BroadcastToView": _first,
    }
)
PRODUCTS = _by_name(
    {
        "MatMul BatchMatMul MatMulExt BatchMatMulExt Mm": _product,
        "Addmm Baddbmm": _product_and_sum,
        "Dense": lambda x, w, bias=None: _product(x, w.T) + (0 if bias is None else bias),
    }
)
_ELEMENTWISE = _by_name(
    {
        "Cast Identity TensorMove MoveTo Contiguous Clone ScalarToTensor TupleToTensor": _first,
        "TensorToScalar": lambda x: x.item(),
        "Add": np.add,
        "Sub": np.subtract,
        "AddExt AddScalar": lambda a, b, alpha=1: a + alpha * b,
        "SubExt SubScalar": lambda a, b, alpha=1: a - alpha * b,
        "AddN": lambda *items: sum(items[0] if isinstance(items[0], tuple) else items),
        "Addcmul AddcmulExt": lambda x, a, b, value: x + value * a * b,
        "Addcdiv AddcdivExt": lambda x, a, b, value: x + value * a / b,
        "Lerp LerpScalar": lambda a, b, weight: a + weight * (b - a),
        "Mul Muls": np.multiply,
        "Div Divs RealDiv": np.true_divide,
        "DivNoNan": lambda a, b: np.where(b == 0, 0, a / b),
        "FloorDiv FloorDivScalar": np.floor_divide,
        "FloorMod RemainderTensorScalar RemainderTensorTensor": np.mod,
        "Mod": np.fmod,
        "Pow PowTensorScalar PowScalarTensor": np.power,
        "Neg": np.negative,
        "Abs": np.abs,
        "Sign": np.sign,
        "Sqrt": np.sqrt,
        "Rsqrt": lambda x: 1 / np.sqrt(x),
        "Square": np.square,
        "Reciprocal Inv": np.reciprocal,
        "Exp": np.exp,
        "Expm1": np.expm1,
        "Log": np.log,
        "Log1p": np.log1p,
        "Cos": np.cos,
        "Sin": np.sin,
        "Tanh": np.tanh,
        "TanhGrad": lambda y, dy: dy * (1 - y * y),
        "SqrtGrad": lambda y, dy: dy / (2 * y),
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
        "ReLU": lambda x: np.maximum(x, 0),
        "ReluGrad": lambda dy, y: np.where(y > 0, dy, 0),
        "Floor": np.floor,
        "Ceil": np.ceil,
        "Round": np.round,
        "Maximum ClampMin": np.maximum,
        "Minimum": np.minimum,
        "ClampScalar ClampTensor": np.clip,
        "Select SelectV2": np.where,
        "MaskedFill": lambda x, mask, value: np.where(mask, value, x),
        "IsFinite": np.isfinite,
        "IsNan": np.isnan,
        "IsInf": np.isinf,
        "Equal EqScalar": np.equal,
        "NotEqual NeScalar": np.not_equal,
        "Greater GreaterScalar": np.greater,
        "GreaterEqual GreaterEqualScalar": np.greater_equal,
        "Less LessScalar": np.less,
        "LessEqual LessEqualScalar": np.less_equal,
        "LogicalAnd": np.logical_and,
        "LogicalOr": np.logical_or,
        "LogicalNot": np.logical_not,
        "BiasAdd": lambda x, bias, *_: x + bias.reshape((-1,) + (1,) * (x.ndim - 2)),
    }
)
_REDUCTIONS = _by_name(
    {
        "ReduceSum": _sum,
        "SumExt": _reduction(np.sum),
        "ReduceMean MeanExt": _reduction(np.mean),
        "ReduceMax Max": _reduction(np.max),
        "ReduceMin Min": _reduction(np.min),
        "ReduceAll": _reduction(np.all),
        "ReduceAny": _reduction(np.any),
        "LpNormV2 LinalgVectorNorm Norm": _norm,
        "Softmax": _softmax,
        "MatrixInverseExt": np.linalg.inv,
        "LinalgQr": lambda x, *_: tuple(np.linalg.qr(x)),
        "Svd": _svd,
        "BiasAddGrad": lambda dy, *_: _wide(dy).sum((0, *range(2, dy.ndim))),
        "AllFinite": lambda *items: not all(np.isfinite(x).all() for x in items),  # sic: overflow
    }
)
_MOVES = _by_name(
    {
        "Eye": lambda rows, columns, *_: np.eye(rows, columns),
        "Tile": np.tile,
        "RepeatInterleaveInt": lambda x, count, axis, *_: np.repeat(x, count, axis),
        "Transpose TransposeView": np.transpose,
        "TransposeExtView": np.swapaxes,
        "Concat": np.concatenate,
        "StackExt": np.stack,
        "UnstackExtView": lambda x, axis: tuple(np.moveaxis(x, axis, 0)),
        "Gather": _gather,
        "GatherD": lambda x, axis, indices: np.take_along_axis(x, indices, axis),
        "SortExt": _sort,
        "IndexSelect": lambda x, axis, indices: np.take(x, indices, axis),
        "Split": lambda x, axis, count: tuple(np.split(x, count, axis)),
        "SplitTensor SplitTensorView": _split_every,
        "Chunk ChunkView": lambda x, count, axis: _split_every(x, -(-x.shape[axis] // count), axis),
        "SplitWithSize SplitWithSizeView": lambda x, sizes, axis: tuple(
            np.split(x, np.cumsum(sizes)[:-1], axis)
        ),
        "Slice": _slice,
        "SliceExt SliceExtView": lambda x, axis, *bounds: _along(x, axis, slice(*bounds)),
        "SelectExtView": _along,
        "Narrow NarrowView": _narrow,
        "StridedSlice": _strided_slice,
        "ConstantPadND": _pad,
    }
)
# Their first input is a Parameter, which gets the result.
_WRITES = _by_name(
    {
        "Assign InplaceCopy InplaceFillScalar InplaceFillTensor": lambda old, new, *_: new,
        "AssignAdd": lambda old, x, *_: old + x,
        "AssignSub": lambda old, x, *_: old - x,
        "InplaceAddExt InplaceAddsExt": lambda old, x, alpha, *_: old + alpha * x,
        "InplaceSubExt InplaceSubScalar": lambda old, x, alpha, *_: old - alpha * x,
        "InplaceMul InplaceMuls": lambda old, x, *_: old * x,
        "InplaceDiv InplaceDivs": lambda old, x, *_: old / x,
        "InplaceZero": lambda *_: 0,
        "AdamW": _adamw,
    }
)
# These take the node's attributes first.
_WITH_SETTINGS: dict[str, Callable[..., Any]] = {
    "Stack": lambda s, *x: np.stack(x[0] if isinstance(x[0], tuple) else x, s["axis"]),
    "Unstack": lambda s, x: tuple(np.moveaxis(x, s["axis"], 0)),
    "LpNorm": lambda s, x: _norm(x, s["p"], s["axis"], s["keep_dims"]),
    "Pad": lambda s, x: np.pad(x, s["paddings"]),
}
_PLAIN = BOOKKEEPING | RESHAPES | FILLS | PRODUCTS | _ELEMENTWISE | _REDUCTIONS | _MOVES | _WRITES


def writes(kind: str) -> bool:
    """Whether an operator, known or not, changes its first input."""
    return kind in _WRITES or kind.startswith(("Inplace", "Assign", "Apply", "Scatter", "Adam"))


def function_of(node: Node) -> Callable[..., Any]:
    """The function of a node's inputs that gives its result."""
    if node.kind in _WITH_SETTINGS:
        return lambda *inputs: _WITH_SETTINGS[node.kind](node.settings, *inputs)
    if node.kind == "Baddbmm":
        return partial(_in_steps, node.type.store)  # type: ignore[union-attr]
    if node.kind not in _PLAIN:
        raise UnknownOperatorError(node)
    return _PLAIN[node.kind]
