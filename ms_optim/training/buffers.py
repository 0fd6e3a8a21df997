"""Statistics that the forward pass writes, and that a skipped update must take back."""

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from .. import aclnn
from ..model.routing import MAX_LOGITS
from .precision import NORMS


class Buffers(nn.Cell):
    """Keeps the running statistics as they were before an update's first micro-batch.

    Otherwise one overflow would leave NaN in a BatchNorm's mean for good, or have QK-clip divide
    by an infinite logit.
    """

    def __init__(self, network: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        found = {id(p): p for p in network.get_parameters() if MAX_LOGITS in p.name}
        for _, cell in network.cells_and_names():
            if isinstance(cell, NORMS):
                for name in ("moving_mean", "moving_variance", "running_mean", "running_var"):
                    if isinstance(value := getattr(cell, name, None), Parameter):
                        found[id(value)] = value
        self.any = bool(found)
        self.live = ParameterTuple(found.values())
        self.kept = ParameterTuple(
            Parameter(Tensor(np.zeros(p.shape), p.dtype), f"train_step.kept.{p.name}", False)
            for p in self.live
        )

    def keep(self) -> None:
        """Graph code: remember the statistics."""
        if self.any:
            ops.HyperMap()(aclnn.assign, self.kept, self.live)

    def keep_if(self, first: Tensor) -> None:
        """Graph code: the same, if this micro-batch is an update's `first`."""
        if self.any:
            ops.HyperMap()(ops.partial(_copy_if, first), self.kept, self.live)

    def restore(self) -> None:
        """Graph code: go back to what was remembered."""
        if self.any:
            ops.HyperMap()(aclnn.assign, self.live, self.kept)


def _copy_if(condition: Tensor, target: Parameter, source: Parameter) -> Tensor:
    return aclnn.assign(target, ops.where(condition, source, target))
