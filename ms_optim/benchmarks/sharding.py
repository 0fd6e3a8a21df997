"""A step with the work shared among ranks, and without. Run as a script by msrun."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.communication import init

from ms_optim import native
from ms_optim.benchmarks.timing import seconds
from ms_optim.benchmarks.workloads import Shape, blocks
from ms_optim.model import ModelLayout, Shard
from ms_optim.optimizers import Muon
from ms_optim.parallel import rank, world_size

MEASURED = blocks(512, 6)


class Repeating(nn.Cell):
    """Every rank gathers every matrix, and orthogonalises it."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.muon = Muon(_weights(shapes))
        self.gather = ops.AllGather()

    def construct(self, *shards: Tensor) -> Tensor:
        return self.muon(ops.HyperMap()(self.gather, shards))


def measure(rounds: int) -> dict[str, dict[str, float]]:
    network, random = nn.Cell(), np.random.default_rng(0)
    local = [(rows // world_size(), columns) for rows, columns in MEASURED]
    for index, shape in enumerate(local):
        setattr(network, f"w{index}", Parameter(np.zeros(shape, np.float32), f"w{index}"))
    layout = ModelLayout(network, shards={"*": Shard(0)}, tensor_parallel=world_size())
    contenders: dict[str, tuple[Any, Sequence[Shape]]] = {
        "TP, owners": (Muon(network.trainable_params(), model=layout), local),
        "TP, every rank repeats": (Repeating(MEASURED), local),
        "DP, shard_state": (Muon(_weights(MEASURED), shard_state=True), MEASURED),
        "DP": (Muon(_weights(MEASURED)), MEASURED),
    }
    grads = {
        name: [Tensor(random.standard_normal(shape, np.float32)) for shape in shapes]
        for name, (_, shapes) in contenders.items()
    }

    def once(name: str) -> tuple[float, int]:
        ops.AllGather()(Tensor([0], ms.int32)).asnumpy()  # so that the ranks start together
        native.load().take_flops()
        taken = seconds(lambda: contenders[name][0](*grads[name]).asnumpy())
        return taken, native.load().take_flops()

    turns = [{name: once(name) for name in contenders} for _ in range(rounds + 1)][1:]
    return {
        name: {
            "seconds": median(turn[name][0] for turn in turns),
            "flops": turns[0][name][1],
            "state": sum(s.parameter.size for s in getattr(cell, "muon", cell).state_slots()) * 4,
        }
        for name, (cell, _) in contenders.items()
    }


def _weights(shapes: Sequence[Shape]) -> list[Parameter]:
    return [Parameter(np.zeros(shape, np.float32), f"w{i}") for i, shape in enumerate(shapes)]


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    init()
    Path(f"rank{rank()}.json").write_text(json.dumps(measure(int(sys.argv[1]))))
