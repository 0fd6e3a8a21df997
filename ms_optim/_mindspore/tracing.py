"""Inferring shapes without running anything."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from . import lookup


def trace(function: Callable[[Tensor], Any]) -> Any:
    """The constants that graph code gives for a Tensor of shape (1,), such as other shapes."""
    found: list[Any] = []

    @ops.constexpr(reuse_result=False)
    def record(value: Any) -> int:
        found.append(value)
        return 0

    class Traced(nn.Cell):
        def construct(self, x: Tensor) -> Tensor:
            return x + record(function(x))

    cell, x = Traced(), Tensor(np.zeros(1, np.float32))
    executor = lookup(
        "mindspore.graph.api:_cell_graph_executor",
        "mindspore.common.api:_cell_graph_executor",
        without="trying a model's split starts the device's compiler",
    )
    alone: dict[str, Any] = {"parallel_mode": "stand_alone"}  # there is nothing to partition
    if ms.get_auto_parallel_context("full_batch"):
        alone["full_batch"] = False
    before = {key: ms.get_auto_parallel_context(key) for key in alone}
    ms.set_auto_parallel_context(**alone)
    try:
        if executor is None:
            cell.compile(x)
        else:
            executor.compile(cell, x, phase="export.trace")  # this stops before any back end
    finally:
        ms.set_auto_parallel_context(**before)
    return found[0]
