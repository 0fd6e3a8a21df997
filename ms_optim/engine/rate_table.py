"""The graph code that gives each group's rate."""

import itertools
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from .. import aclnn
from ..tensors import overwrite
from .sources import Source, UpdateIndex

_tables = itertools.count()


class RateTable(nn.Cell):
    """`table()` gives the rates of the next update: each is a source times a multiplier.

    Args:
        sources: The distinct sources. Each is evaluated once, however many rates share it.
        places: For each rate, the place of its source.
        factors: Each rate's first multiplier.

    Attributes:
        multipliers: One Parameter for each rate, so that changing it compiles nothing.
        used: One Parameter for each rate, which `table()` sets while `records` is on.
    """

    def __init__(
        self,
        index: UpdateIndex,
        sources: Sequence[Source],
        places: Sequence[int],
        factors: Sequence[float],
    ) -> None:
        super().__init__(auto_prefix=False)
        self.index, self.places = index, tuple(places)
        self.sources = nn.CellList(list(sources), auto_prefix=False)
        self.scheduled = any(source.scheduled for source in sources)
        self.records = False
        self._factors = list(factors)
        # Past Cell's registry, so that they are not taken for state. No enclosing Cell prefixes
        # their names then, and two optimizers in one graph need different ones.
        prefix = f"rates.{next(_tables)}"
        self.__dict__.update(
            multipliers=_scalars(f"{prefix}.multiplier", factors),
            used=_scalars(f"{prefix}.used", [0.0] * len(places)),
        )

    def construct(self) -> tuple[Tensor, ...]:
        rates = self.evaluate()
        if self.records:
            for used, rate in zip(self.used, rates):
                aclnn.assign(used, rate)
        return rates

    def evaluate(self) -> tuple[Tensor, ...]:
        """Graph code: the rates, which are not recorded."""
        index = self.index()
        values = [source(index) for source in self.sources]
        return tuple([values[at] * factor for at, factor in zip(self.places, self.multipliers)])

    def constants(self) -> tuple[Tensor, ...]:
        """The same without a graph, when no source is scheduled."""
        values = [source.value for source in self.sources]
        return tuple(
            values[place] if factor == 1 else Tensor(values[place].asnumpy() * np.float32(factor))
            for place, factor in zip(self.places, self._factors)
        )

    def start_recording(self) -> None:
        """From now on, what is compiled records the rates in `used`. They start from 0."""
        for used in self.used if self.records else ():
            overwrite(used, Tensor(0, ms.float32))
        self.records = True

    def set_multiplier(self, place: int, factor: float) -> None:
        self._factors[place] = factor
        overwrite(self.multipliers[place], Tensor(factor, ms.float32))


def _scalars(name: str, values: Sequence[float]) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(Tensor(x, ms.float32), f"{name}.{n}", False) for n, x in enumerate(values)
    )
