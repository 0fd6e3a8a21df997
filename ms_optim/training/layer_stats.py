"""The RMS of each parameter's gradient, update and weight, which is how Muon is tuned."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from mindspore import Parameter

from ..tensors import widen


class LayerStats:
    """Measures one update in `every`. That one needs a copy of the weights in host memory.

    Attributes:
        latest: By parameter name, its "grad_rms", "update_rms" and "weight_rms".
    """

    def __init__(self, weights: Sequence[Parameter], grad_norms: Parameter, every: int) -> None:
        self._weights, self._grad_norms, self._every = weights, grad_norms, every
        self.latest: dict[str, dict[str, float]] = {}

    @contextmanager
    def around(self, update: int) -> Iterator[None]:
        """Run the update with this number inside the block."""
        if update % self._every:
            yield
            return
        before = [_values(weight).copy() for weight in self._weights]
        yield
        self.latest = {}
        for weight, old, norm in zip(self._weights, before, self._grad_norms.asnumpy()):
            new = _values(weight)
            self.latest[weight.name] = {
                "grad_rms": float(norm) / new.size**0.5,
                "update_rms": _rms(new - old),
                "weight_rms": _rms(new),
            }


def _values(weight: Parameter) -> np.ndarray:
    return widen(weight.init_data()).asnumpy()


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values), dtype=np.float64)))
