"""The iteration as a function."""

from functools import lru_cache
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

from ..native.kernel import choose_backend
from .batches import Shape, batch_shape, choose_precision, for_batches
from .coefficients import Triple, resolve


def orthogonalize(
    x: Tensor,
    coefficients: Any = "jordan",
    steps: int | None = None,
    *,
    precision: str | None = None,
    backend: str = "auto",
) -> Tensor:
    """Move the singular values of `x` towards 1 by Newton–Schulz, and keep its singular vectors.

    It works from Python and inside a compiled graph. It has no gradient on the native back end.

    Args:
        x: A matrix; a 3-D batch of matrices; or a convolution kernel, taken as (out, rest).
        coefficients: "jordan", "you", "polar_express", "deepseek_v4", or a list of (a, b, c).
        steps: The number of steps. None is the set's own.
        precision: "float32" (the default on CPU), "bfloat16" or "mindformers".
        backend: "auto", "native" or "graph".

    Returns:
        A Tensor with the shape and type of `x`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a Tensor, but got {type(x)}")
    return _planned(x.shape, x.dtype, coefficients, steps, precision, backend)(x)


@ops.constexpr(reuse_result=False, check=False)
def _planned(
    shape: Shape, dtype: Any, coefficients: Any, steps: int | None, precision: Any, backend: str
) -> nn.Cell:
    if dtype not in (ms.float32, ms.float16, ms.bfloat16):
        raise TypeError(f"x must be float32, float16 or bfloat16, but got {dtype}")
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"x must have two or more dimensions, none empty, but has shape {shape}")
    triples = resolve(coefficients, steps)
    return _cached(shape, triples, choose_precision(precision), choose_backend(backend))


@lru_cache(maxsize=64)
def _cached(shape: Shape, triples: tuple[Triple, ...], precision: str, backend: str) -> nn.Cell:
    return _Orthogonalize(shape, triples, precision, backend)


class _Orthogonalize(nn.Cell):
    def __init__(
        self, shape: Shape, triples: tuple[Triple, ...], precision: str, backend: str
    ) -> None:
        super().__init__()
        self.as_batch = batch_shape(shape)
        self.iterate = for_batches([self.as_batch], triples, precision, backend)

    def construct(self, x: Tensor) -> Tensor:
        batch = x.astype(ms.float32).reshape(self.as_batch)
        return self.iterate((batch,))[0].reshape(x.shape).astype(x.dtype)
