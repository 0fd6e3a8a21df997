"""The numbers that may change from one update to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.nn.optim.optimizer import _IteratorLearningRate


class Settings(nn.Cell):
    """`settings()` gives each distinct rate and decay of this update, as float32 scalars.

    The stock `get_lr()` would evaluate a group's schedule once for each of its parameters.

    Attributes:
        rates: For each parameter, the place of its rate in the result.
        decays: The same for its weight decay.
        momenta: The same for its scheduled momentum, or -1.
    """

    def __init__(self, optimizer: nn.Optimizer) -> None:
        super().__init__(auto_prefix=False)
        self.global_step, self.first_step = optimizer.global_step, optimizer.first_step
        self.lag = optimizer.schedule_lag
        self.sources = nn.CellList(auto_prefix=False)
        count = len(optimizer.parameters)
        rates = optimizer.learning_rate
        self.rates = self._add(list(rates) if optimizer.is_group_lr else [rates] * count, id)
        decays = optimizer.weight_decay
        self.decays = self._add(decays if optimizer.is_group else [decays] * count, _decay_key)
        self.momentum = -1
        self.momenta = (-1,) * count

    def _add(self, values: Sequence[Any], key: Callable[[Any], Any]) -> tuple[int, ...]:
        places: dict[Any, int] = {}
        for value in values:
            if key(value) not in places:
                places[key(value)] = len(self.sources)
                self.sources.append(_Source(value))
        return tuple(places[key(value)] for value in values)

    def follow_momentum(self, schedule: nn.Cell) -> None:
        (self.momentum,) = self._add([schedule], id)
        self.momenta = (self.momentum,) * len(self.rates)

    @property
    def count(self) -> int:
        return len(self.sources)

    def describe(self, index: int) -> tuple[str, str]:
        """A parameter's rate and decay, for a summary."""
        rate, decay = (self.sources[places[index]] for places in (self.rates, self.decays))
        return rate.describe(), decay.describe()

    def rate_schedules(self) -> list[nn.Cell]:
        sources = (self.sources[place] for place in dict.fromkeys(self.rates))
        return [source.value for source in sources if source.scheduled]

    def construct(self) -> tuple[Tensor, ...]:
        index = self.global_step
        if self.first_step:
            index = ops.maximum(index - self.first_step - self.lag, 0)
        return tuple([source(index) for source in self.sources])

    def directly(self) -> tuple[Tensor, ...]:
        """The same from Python, starting a graph only for a schedule."""
        if any(source.scheduled for source in self.sources):
            return self()
        return tuple(source.value for source in self.sources)


class ListedRates(_IteratorLearningRate):
    """One rate for each update, and after that the last. The stock one fails inside its Gather."""

    def construct(self, global_step: Tensor) -> Tensor:
        index = ops.clip_by_value(global_step, 0, self.learning_rate.shape[0] - 1)
        return self.gather(self.learning_rate, index, 0)


class _Source(nn.Cell):
    def __init__(self, value: Tensor | Parameter | nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.value, self.scheduled = value, isinstance(value, nn.Cell)

    def describe(self) -> str:
        return type(self.value).__name__ if self.scheduled else f"{float(self.value):.6g}"

    def construct(self, step: Tensor) -> Tensor:
        if not self.scheduled:
            return self.value
        value = self.value(step)
        if not isinstance(value, Tensor):
            return Tensor(value, ms.float32)
        return value.astype(ms.float32).reshape(())


def _decay_key(decay: Any) -> Any:
    return id(decay) if isinstance(decay, nn.Cell) else float(decay)
