"""One process of the memory benchmark. For each line of input it takes a step, and reports."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import mindspore as ms
import numpy as np
import psutil
from mindspore import Tensor, nn, ops

from ms_optim.benchmarks.timing import seconds
from ms_optim.lm.config import GPTConfig
from ms_optim.lm.gpt import GPT
from ms_optim.memory import peak_resident
from ms_optim.offload import Offload
from ms_optim.optimizers import AdamW
from ms_optim.swap import SwapConfig, SwapManager
from ms_optim.training import TrainStep


class Block(nn.Cell):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.up = nn.Dense(width, inner, has_bias=False)
        self.down = nn.Dense(inner, width, has_bias=False)

    def construct(self, x: Tensor) -> Tensor:
        return x + self.down(ops.relu(self.up(x)))


class Residual(nn.Cell):
    def __init__(self, width: int, inner: int, layers: int) -> None:
        super().__init__()
        self.blocks = nn.CellList([Block(width, inner) for _ in range(layers)])

    def construct(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return (x * x).mean()


def steps(job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    random, size, rows = np.random.default_rng(0), job["size"], job["rows"]
    if job["model"] == "gpt":
        network = GPT(GPTConfig(**size))
        batch = [Tensor(random.integers(256, size=(rows, size["context"]), dtype=np.int32))] * 2
    else:
        network = Residual(**size)
        batch = [Tensor(random.standard_normal((rows, size["width"]), np.float32))]
    for block in network.blocks if job.get("recompute") else ():
        block.recompute()
    cached = psutil.virtual_memory().cached
    offload = Offload("all", job["directory"]) if job.get("offload") else None
    step = TrainStep(network, AdamW(network.trainable_params(), 1e-4, offload=offload))
    if "swap" in job:
        config = SwapConfig(1, 2, directory=job["directory"], **job["swap"])
        SwapManager(step, network.blocks, config, automatic=True)
    while True:
        taken = seconds(lambda: step(*batch).asnumpy())
        chosen = step.swap_manager.choices if step.swap_manager else ()
        yield {
            "peak": peak_resident(),
            "seconds": taken,
            "page_cache": max(psutil.virtual_memory().cached - cached, 0),
            "state": 8 * sum(param.size for param in network.trainable_params()),
            "loss": float(step.loss),
            "choices": ", ".join(f"{chosen.count(c)} {c}" for c in dict.fromkeys(chosen)),
        }


if __name__ == "__main__":
    results = steps(json.loads(sys.argv[1]))
    for _ in sys.stdin:
        print(json.dumps(next(results)), flush=True)
