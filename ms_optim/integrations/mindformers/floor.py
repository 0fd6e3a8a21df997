"""The key `eps` of MindFormers 2.x: the least norm that a matrix is divided by."""

from typing import Any

from mindspore import Tensor, ops

from ...newton_schulz.iteration import total
from ...optimizers.muon import MuonRule
from ...tensors import cast, widen

DEFAULT = 1e-7  # up to this it only guards against 0 / 0, which our iteration does by itself


class _Floored:
    newton_schulz: Any
    least_norm: float

    def transform(self, x: Tensor) -> Tensor:
        iteration = self.newton_schulz.in_graph
        x = x / ops.maximum(ops.sqrt(total(x * x)), self.least_norm)
        return widen(iteration.iterate(cast(iteration.dtype, x), False))


def with_floor(rule: type[MuonRule], eps: Any) -> type[MuonRule]:
    """`rule`, where a matrix of a norm below `eps` is divided by `eps`."""
    return type(f"Floored{rule.__name__}", (_Floored, rule), {"least_norm": float(eps)})
