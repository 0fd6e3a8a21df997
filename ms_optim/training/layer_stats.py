"""The RMS of each parameter's gradient, update and weight, which is how Muon is tuned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from ..tensors import overwrite, widen


class GradientRms(nn.Cell):
    """Graph code that measures the averaged gradients times a factor, while `wanted` is set."""

    def __init__(self, count: int) -> None:
        super().__init__(auto_prefix=False)
        self.wanted = Parameter(Tensor(False), "train_step.measures", False)
        self.values = Parameter(np.zeros(count, np.float32), "train_step.gradient_rms", False)

    def construct(self, grads: tuple[Tensor, ...], factor: Any) -> None:
        if self.wanted:
            squares = ops.Map()(ops.partial(_mean_square, factor), grads)
            ops.assign(self.values, ops.sqrt(ops.stack(squares)))


class LayerStats:
    """Measures one update in `every`. That one needs a copy of the weights in host memory.

    Attributes:
        latest: By parameter name, its "grad_rms", "update_rms" and "weight_rms".
        update: The update, from 1, that `latest` is of.
    """

    def __init__(self, weights: Sequence[Parameter], every: int) -> None:
        self._weights, self._every = weights, every
        self.gradient_rms = GradientRms(len(weights))
        self.latest: dict[str, dict[str, float]] = {}
        self.update = 0

    @contextmanager
    def around(self, update: int) -> Iterator[None]:
        """Run the update with this number inside the block."""
        if update % self._every:
            yield
            return
        before = [_values(weight).copy() for weight in self._weights]
        overwrite(self.gradient_rms.wanted, Tensor(True))
        try:
            yield
        finally:
            overwrite(self.gradient_rms.wanted, Tensor(False))
        self.update, self.latest = update, {}
        for weight, old, gradient in zip(self._weights, before, self.gradient_rms.values.asnumpy()):
            new = _values(weight)
            self.latest[weight.name] = {
                "grad_rms": float(gradient),
                "update_rms": _rms(new - old),
                "weight_rms": _rms(new),
            }


def _mean_square(factor: Any, grad: Tensor) -> Tensor:
    return ops.ReduceMean()(ops.square(grad * factor))


def _values(weight: Parameter) -> np.ndarray:
    return widen(weight.init_data()).asnumpy()


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values), dtype=np.float64)))
