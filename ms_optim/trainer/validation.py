"""The mean of a model's scalar outputs over a data set and over the ranks."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mindspore as ms
from mindspore import Tensor

from ..parallel import rank
from ..parallel.agreement import together


class Means:
    """Averages each output that is one number, weighting each batch.

    The output `weight_key` is the weight itself, so it is summed.
    """

    def __init__(self, weight_key: Any = None) -> None:
        self._weight_key = weight_key
        self._sums: dict[str, float] = {}
        self._count = 0.0

    def add(self, outputs: Any, loss: Tensor, weight: float) -> None:
        if not weight:  # its loss is 0/0
            return
        named = outputs if isinstance(outputs, Mapping) else {}
        scalars = {key: x for key, x in named.items() if isinstance(x, Tensor) and x.ndim == 0}
        for key, value in {**scalars, "loss": loss}.items():
            self._sums[key] = self._sums.get(key, 0.0) + weight * mean_of(value)
        self._count += weight

    def result(self) -> dict[str, float]:
        sums: Any = Counter()
        count = 0.0
        for own_sums, own_count in together(lambda: (self._sums, self._count)):
            sums.update(own_sums)
            count += own_count
        if not count:
            raise ValueError("eval_dataset gave no batch, or none of any weight")
        return {
            key: count if key == self._weight_key else total / count for key, total in sums.items()
        }


def from_rank_0(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics, with each number among them as rank 0 has it."""

    def numbers() -> dict[str, float]:
        found = {}
        for key, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):  # a text, or a whole array
                found[key] = float(value)
        return found

    first = together(numbers, "the metrics")[0]
    return {**metrics, **first} if rank() else metrics


def mean_of(value: Tensor) -> float:
    return float((value if value.dtype == ms.float32 else value.float()).asnumpy().mean())
