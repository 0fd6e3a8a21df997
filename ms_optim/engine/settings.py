"""The numbers that may change from one update to the next, as the back ends get them."""

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn

from .rates import Rates
from .sources import Source


class Settings(nn.Cell):
    """`settings()` gives each distinct rate, decay and momentum of this update, as float32 scalars.

    The stock `get_lr()` would evaluate a group's schedule once for each of its parameters.

    Args:
        momenta: Each parameter's momentum schedule, or None.

    Attributes:
        rates: For each parameter, the place of its rate in the result.
        decays: The same for its weight decay.
        momenta: The same for its scheduled momentum, or -1.
        count: The length of the result.
    """

    def __init__(self, optimizer: Any, rates: Rates, momenta: Sequence[nn.Cell | None]) -> None:
        super().__init__(auto_prefix=False)
        self.global_step, self.first_step = optimizer.global_step, optimizer.first_step
        self.table, self.rates, self._describe_rate = rates.table, rates.places, rates.describe
        self.others = nn.CellList(auto_prefix=False)
        self._first_other = len(rates.table.places)
        decays = optimizer.weight_decay
        self.decays = self._add(decays if optimizer.is_group else [decays] * len(self.rates))
        self.momenta = self._add(momenta)
        self.count = self._first_other + len(self.others)
        self._scheduled = self.table.scheduled or any(other.scheduled for other in self.others)

    def _add(self, values: Sequence[Any]) -> tuple[int, ...]:
        keys = [float(value.asnumpy()) if isinstance(value, Tensor) else value for value in values]
        places: dict[Any, int] = {None: -1}
        for key, value in zip(keys, values):
            if key not in places:
                places[key] = self._first_other + len(self.others)
                self.others.append(Source(value))
        return tuple(places[key] for key in keys)

    def construct(self) -> tuple[Tensor, ...]:
        index = self.table.index()
        return self.table() + tuple([other(index) for other in self.others])

    def directly(self) -> tuple[Tensor, ...]:
        """The same from Python, starting a graph only where it must."""
        if self._scheduled or self.table.records:
            return self()
        return self.table.constants() + tuple(other.value for other in self.others)

    def describe(self, index: int) -> tuple[str, str]:
        """A parameter's rate and decay, for a summary."""
        decay = self.others[self.decays[index] - self._first_other]
        return self._describe_rate(index), "scheduled" if decay.scheduled else decay.describe()
