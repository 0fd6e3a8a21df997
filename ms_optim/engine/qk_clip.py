"""Calling a model's QK-clip after the update."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import ParameterTuple, Tensor, ops

from ..parallel import on_cpu
from ..tensors import widen
from ..tuples import column, each, pick
from .plan import Entry
from .subset import write


@ms.jit_class
class QKClip:
    """The model is shown the float32 masters, and what it returns goes to them and the weights."""

    def __init__(
        self,
        model: Any,
        entries: Sequence[Entry],
        weights: ParameterTuple,
        masters: ParameterTuple,
        threshold: float,
    ) -> None:
        self.weights, self.masters, self.on_cpu = weights, masters, on_cpu()
        self.mastered = tuple(master is not weight for weight, master in zip(weights, masters))
        self.names = tuple(weight.name for weight in weights)
        # A CPU graph cannot read a bfloat16 Parameter a second time, between two writes.
        self.unreadable = tuple(
            entry.name if self.on_cpu and entry.updated_here and master.dtype == ms.bfloat16 else ""
            for entry, master in zip(entries, masters)
        )
        self.layers = model.get_param_layer_indices(weights)
        self.threshold = Tensor([float(threshold)], ms.float32)
        make = getattr(model, "make_model_muon_fns", None)
        functions: Any = make() if make else (None, None)
        self.split, self.merge = functions
        self.scaling = model.apply_qk_clip_scaling

    def __call__(self) -> Any:
        arguments = self.masters, self.names, self.layers, self.threshold, self.split, self.merge
        pairs = tuple(self.scaling(*arguments))
        if not pairs:
            return ()
        indices, clipped = column(pairs, 0), column(pairs, 1)
        _refuse(pick(self.unreadable, indices))
        targets = (pick(self.mastered, indices), pick(self.weights, indices))
        masters = pick(self.masters, indices)
        return each(ops.partial(write, self.on_cpu), *targets, masters, each(widen, clipped))


@ops.constexpr(reuse_result=False)
def _refuse(names: tuple[str, ...]) -> None:
    for name in filter(None, names):
        raise ValueError(f"{name} is bfloat16, so on a CPU QK-clip needs its master_weights")
