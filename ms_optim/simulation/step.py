"""A training step whose update can be run and counted apart from the rest."""

from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from .update import MARK


class Step(nn.TrainOneStepCell):
    """Forward pass, backward pass and `optimizer`, without branches.

    Each gradient is multiplied by a Parameter that marks it in the compiled program, where
    `Cluster.update` replaces it. The network may return several losses.
    """

    def __init__(self, network: nn.Cell, optimizer: nn.Optimizer) -> None:
        super().__init__(network, optimizer, sens=1.0)
        self.marks = ParameterTuple(_one(MARK + weight.name) for weight in self.weights)
        self.scale = _one("loss_scale")
        self.map = ops.HyperMap()

    def construct(self, *inputs: Tensor) -> Any:
        losses = self.network(*inputs)
        sensitivities = self.map(ops.partial(_filled, self.scale), losses)
        gradients = self.grad(self.network, self.weights)(*inputs, sensitivities)
        return ops.depend(losses, self.optimizer(self.map(_marked, gradients, self.marks)))


def _one(name: str) -> Parameter:
    return Parameter(Tensor(1.0, ms.float32), name, requires_grad=False)


def _filled(scale: Tensor, loss: Tensor) -> Tensor:
    return ops.ones_like(loss) * ops.cast(scale, loss.dtype)


def _marked(gradient: Tensor, mark: Tensor) -> Tensor:
    return ops.mul(gradient, ops.cast(mark, gradient.dtype))
