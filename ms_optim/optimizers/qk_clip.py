"""Calling a model's QK-clip after the update."""

from typing import Any

import mindspore as ms
from mindspore import ParameterTuple, Tensor, nn

from ..engine.subset import write
from ..tensors import widen


class QKClip(nn.Cell):
    """The model is shown the float32 masters, and what it returns goes to them and the weights."""

    def __init__(
        self, model: Any, weights: ParameterTuple, masters: ParameterTuple, threshold: float
    ) -> None:
        super().__init__(auto_prefix=False)
        self.weights, self.masters = weights, masters
        self.names = tuple(weight.name for weight in weights)
        self.layers = model.get_param_layer_indices(weights)
        self.threshold = Tensor([threshold], ms.float32)
        self.split, self.merge = model.make_model_muon_fns()
        self.scaling = model.apply_qk_clip_scaling

    def construct(self, done: Tensor) -> Tensor:
        arguments = self.masters, self.names, self.layers, self.threshold, self.split, self.merge
        for index, clipped in self.scaling(*arguments):
            write(self.weights[index], self.masters[index], widen(clipped))
        return done
