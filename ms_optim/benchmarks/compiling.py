"""The time from building an optimizer on the graph back end to the end of its first update."""

import numpy as np
from mindspore import Tensor, nn

from ms_optim.benchmarks.timing import seconds
from ms_optim.model import Attention, MaxLogits, ModelLayout
from ms_optim.optimizers import Muon


class _Layer(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Dense(64, 192, has_bias=False), nn.Dense(64, 64)
        self.max_logits = MaxLogits(4)


def first_update(layers: int, clip: bool) -> float:
    network = nn.SequentialCell([_Layer() for _ in range(layers)])
    params = network.trainable_params()
    grads = [Tensor(np.ones(param.shape, np.float32)) for param in params]

    def build_and_update() -> None:
        attention = Attention("*", heads=4, qkv="qkv.weight")
        model = ModelLayout(network, attention=attention) if clip else None
        Muon(params, model=model, backend="graph")(*grads).asnumpy()

    return seconds(build_and_update)
