"""One owner per matrix, against every rank repeating the iteration. Run as a script by msrun."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.communication import init

from ms_optim import native
from ms_optim.benchmarks.timing import seconds
from ms_optim.benchmarks.workloads import Shape, blocks
from ms_optim.model import ModelLayout, Shard
from ms_optim.optimizers import Muon
from ms_optim.parallel import ShardLayout, rank, world_size
from ms_optim.parallel.owners import assign_owners

MEASURED = blocks(512, 2)


def calculate(shapes: Sequence[Shape], devices: int, shards: int) -> dict[str, float]:
    """From the real plan: the busiest rank's share of the iterations, and the MiB that it sends.

    In a ring, an AllGather has each rank send all shards but one, and a Broadcast the whole.
    """
    layouts = [ShardLayout((r // shards, c), 0, range(devices), tp=shards) for r, c in shapes]
    costs = [r * c * min(r, c) for r, c in shapes]
    owners = np.array(assign_owners(layouts, costs))
    sizes = np.array([4 * math.prod(shape) / 2**20 for shape in shapes])
    gathered = np.bincount(owners // shards, sizes).max() * (shards - 1) / shards
    return {
        "work with owners": float(np.bincount(owners, costs).max() / sum(costs)),
        "MiB with owners": float(gathered + sizes.sum()),
        "MiB when repeating": float(sizes.sum() * (shards - 1) / shards),
    }


class Repeating(nn.Cell):
    """Every rank gathers every matrix, and orthogonalises it."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.muon = Muon(
            [Parameter(np.zeros(s, np.float32), f"w{i}") for i, s in enumerate(shapes)]
        )
        self.gather = ops.AllGather()

    def construct(self, *shards: Tensor) -> Tensor:
        return self.muon(ops.HyperMap()(self.gather, shards))


def measure(rounds: int) -> dict[str, dict[str, float]]:
    network, random = nn.Cell(), np.random.default_rng(rank())
    local = [(rows // world_size(), columns) for rows, columns in MEASURED]
    for index, shape in enumerate(local):
        setattr(network, f"w{index}", Parameter(np.zeros(shape, np.float32), f"w{index}"))
    layout = ModelLayout(network, shards={"*": Shard(0)}, tensor_parallel=world_size())
    contenders = {
        "owners": Muon(network.trainable_params(), model=layout),
        "repeating": Repeating(MEASURED),
    }
    grads = [Tensor(random.standard_normal(shape, np.float32)) for shape in local]

    def once(cell: nn.Cell) -> tuple[float, int]:
        native.load().take_flops()
        return seconds(lambda: cell(*grads).asnumpy()), native.load().take_flops()

    turns = [{name: once(cell) for name, cell in contenders.items()} for _ in range(rounds + 1)][1:]
    return {
        name: {"seconds": median(turn[name][0] for turn in turns), "flops": turns[0][name][1]}
        for name in contenders
    }


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    init()
    native.load().use_threads(max(native.load().threads // world_size(), 1))
    Path(f"rank{rank()}.json").write_text(json.dumps(measure(int(sys.argv[1]))))
