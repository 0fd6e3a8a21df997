"""The iteration in stock operators, on a batch of matrices."""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Tensor, nn, ops

from .coefficients import Triple, with_restarts


class Iteration(nn.Cell):
    """Orthogonalises each matrix of a float32 Tensor of shape (batch, rows, columns).

    With X wide and of norm 1, a step is X ← a·X + (b·A + c·A²)·X, where A = X·Xᵀ.
    """

    def __init__(self, triples: Sequence[Triple], precision: str) -> None:
        super().__init__()
        self.steps, self.precision = with_restarts(triples, precision), precision
        self.emulates = ms.get_context("device_target") == "CPU"  # it has no bfloat16 product
        self.plain, self.by_transpose = ops.BatchMatMul(), ops.BatchMatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        tall = x.shape[1] > x.shape[2]
        if tall:
            x = ops.transpose(x, (0, 2, 1))
        if self.precision == "mindformers":
            x = self.as_mindformers(x)
        elif self.precision == "float32" and x.shape[2] >= 2 * x.shape[1]:
            x = self.gram_form(normalize(x))
        else:
            x = self.standard_form(normalize(x))
        return ops.transpose(x, (0, 2, 1)) if tall else x

    def standard_form(self, x: Tensor) -> Tensor:
        for a, b, c, _ in self.steps:
            gram = self.product(self.by_transpose, x, x)
            polynomial = b * gram + c * self.product(self.plain, gram, gram)
            x = a * x + self.product(self.plain, polynomial, x)
        return x

    def gram_form(self, x: Tensor) -> Tensor:
        """Dao AI Lab's form: with Z = a·I + b·R + c·R², a step is Q ← Z·Q and R ← Z·R·Z."""
        identity = ops.eye(x.shape[1], x.shape[1], ms.float32)
        fresh, r, q = True, x, x
        for a, b, c, restart in self.steps:
            if fresh:
                r = self.by_transpose(x, x)
            z = a * identity + b * r + c * self.plain(r, r)
            q = z if fresh else self.plain(z, q)
            if restart:
                x = self.plain(q, x)
            else:
                r = self.plain(self.plain(z, r), z)
            fresh = restart
        return x

    def as_mindformers(self, x: Tensor) -> Tensor:
        """The standard form, rounded to bfloat16 wherever MindFormers rounds on Ascend."""
        r = rounded
        x = r(x)
        x = r(x / r(r(ops.sqrt(r(total(r(x * x))))) + 1e-7))
        for a, b, c, _ in self.steps:
            gram = r(self.product(self.by_transpose, x, x))
            polynomial = r(r(b * gram) + r(self.product(self.plain, c * gram, gram)))
            x = r(r(a * x) + r(self.product(self.plain, polynomial, x)))
        return x

    def product(self, multiply: ops.Primitive, left: Tensor, right: Tensor) -> Tensor:
        if self.precision == "float32":
            return multiply(left, right)
        if self.emulates:
            return multiply(rounded(left), rounded(right))
        return multiply(left.astype(ms.bfloat16), right.astype(ms.bfloat16)).astype(ms.float32)


def normalize(x: Tensor) -> Tensor:
    """Divide each matrix by its norm; by its largest entry first, so that no square overflows."""
    x = divide(x, ops.amax(ops.abs(x), (1, 2), True))
    return divide(x, ops.sqrt(total(x * x)))


def total(x: Tensor) -> Tensor:
    """Each matrix's sum. By rows first: one long float32 sum would lose digits."""
    return ops.ReduceSum(True)(ops.ReduceSum(True)(x, 2), 1)


def divide(x: Tensor, by: Tensor) -> Tensor:
    """Divide, where 0 / 0 is 0."""
    return x / (by + (by == 0).astype(ms.float32))


def rounded(x: Tensor) -> Tensor:
    return x.astype(ms.bfloat16).astype(ms.float32)
