"""Orthogonalising many batches of matrices at once, on either back end."""

from collections.abc import Sequence
from itertools import accumulate

import mindspore as ms
from mindspore import Tensor, nn, ops

from .. import checks
from ..native import words
from ..native.kernel import Kernel
from ..tuples import each, pick
from .coefficients import Triple, with_restarts
from .iteration import Iteration

Shape = tuple[int, ...]

# Stacking saves launches, and past this many elements only costs memory.
_STACK_ELEMENTS = 1 << 26


def choose_precision(precision: str | None) -> str:
    if precision is None:
        return "float32" if ms.get_context("device_target") == "CPU" else "bfloat16"
    return checks.choice("precision", precision, words.PRECISIONS)


def for_batches(
    shapes: Sequence[Shape], triples: Sequence[Triple], precision: str, backend: str
) -> nn.Cell:
    """A Cell from a tuple of float32 Tensors, each (batch, rows, columns), to their results."""
    if backend == "native":
        return _Native(shapes, triples, precision)
    return _Stacked(shapes, Iteration(triples, precision))


class _Native(nn.Cell):
    def __init__(self, shapes: Sequence[Shape], triples: Sequence[Triple], precision: str) -> None:
        super().__init__()
        steps = with_restarts(triples, precision)
        self.plan = Tensor(words.encode(words.iteration(precision, steps)))
        self.kernel = Kernel("mso_orthogonalize", [(shape, ms.float32) for shape in shapes])

    def construct(self, batches: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.kernel(self.plan, *batches)


class _Stacked(nn.Cell):
    """Matrices of one shape go through the iteration together."""

    def __init__(self, shapes: Sequence[Shape], iteration: Iteration) -> None:
        super().__init__()
        self.iteration = iteration
        stacks: list[list[int]] = []
        growing: dict[Shape, tuple[list[int], int]] = {}
        for index, (count, rows, columns) in enumerate(shapes):
            stack, size = growing.get((rows, columns), ([], _STACK_ELEMENTS))
            if size >= _STACK_ELEMENTS:
                stack, size = [], 0
                stacks.append(stack)
            stack.append(index)
            growing[rows, columns] = stack, size + count * rows * columns
        self.stacks = tuple(map(tuple, stacks))
        places = {
            index: (number, start)
            for number, stack in enumerate(stacks)
            for index, start in zip(stack, accumulate((shapes[i][0] for i in stack), initial=0))
        }
        self.homes, self.starts = zip(*(places[index] for index in range(len(shapes))))
        self.shapes = tuple(shapes)

    def construct(self, batches: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        results = each(ops.partial(self.iterate, batches), self.stacks)
        return each(ops.partial(_unstack, results), self.homes, self.starts, self.shapes)

    def iterate(self, batches: tuple[Tensor, ...], stack: tuple[int, ...]) -> Tensor:
        return self.iteration(ops.concat(pick(batches, stack)))


def _unstack(results: tuple[Tensor, ...], home: int, start: int, shape: Shape) -> Tensor:
    result = results[home]
    return result if result.shape == shape else ops.slice(result, (start, 0, 0), shape)


def batch_shape(shape: Shape) -> Shape:
    """The (batch, rows, columns) that a matrix, a batch of them or a convolution kernel means."""
    if len(shape) == 3:
        return tuple(shape)
    columns = 1
    for size in shape[1:]:
        columns *= size
    return 1, shape[0], columns
