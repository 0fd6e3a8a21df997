"""All that the training step knows of an optimizer: one interface, for ours and for stock ones."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mindspore import Parameter, ParameterTuple, nn

from ..native.kernel import choose_backend
from ..parallel import ShardLayout
from .groups import GroupedOptimizer
from .hyperparameters import has_momentum
from .rates import Rates, rates_of


class Adapter:
    """One of our optimizers.

    Attributes:
        cell: The optimizer, which graph code calls with the gradients.
        weights: The parameters that it updates.
        layouts: Each one's layout.
        declared_layouts: By name, the layouts that its model declares, also of other parameters.
        masters: Each weight's float32 copy, or the weight itself.
        native: Whether native kernels may be used beside it.
        kind: Its name in a checkpoint.
        first_step: Its `global_step` before the first update.
    """

    is_stock = False

    def __init__(self, optimizer: Any) -> None:
        self.cell = optimizer
        self.weights: ParameterTuple = optimizer.parameters
        self.rates: Rates = rates_of(optimizer)
        if optimizer.loss_scale != 1:
            warnings.warn(
                f"the optimizer divides the gradients by its loss_scale, {optimizer.loss_scale:g}, "
                "although a TrainStep hands them over unscaled; give loss_scale to the step alone",
                stacklevel=4,
            )
        self._describe()

    def _describe(self) -> None:
        optimizer = self.cell
        self.layouts: Sequence[ShardLayout] = optimizer.layouts
        model = getattr(optimizer, "model", None)
        self.declared_layouts: Mapping[str, ShardLayout] = getattr(model, "layouts", {})
        self.masters: Sequence[Parameter] = optimizer.masters
        self.native: bool = optimizer.backend == "native"
        self.first_step: int = optimizer.first_step
        ours = (k for k in type(optimizer).__mro__ if k.__module__.startswith(_PUBLIC_MODULES))
        self.kind: str = next(ours).__name__

    def state(self) -> list[tuple[Parameter, ShardLayout | None]]:
        """The state that this rank holds, with None as the layout of what every rank holds."""
        slots = [(slot.parameter, slot.layout) for slot in self.cell.state_slots()]
        return [*slots, (self.cell.global_step, None)]

    def state_names(self) -> list[str]:
        """The names of the state of all ranks."""
        return [*self.cell.state_names(), self.cell.global_step.name]

    def rule_names(self) -> dict[str, str]:
        """The name of each weight's rule, by the weight's name."""
        return dict(self.cell.rule_names)

    def state_was_replaced(self) -> None:
        """Say that all state has been loaded anew."""
        self.cell.state_was_replaced()

    def check(self) -> None:
        """Raise OSError if the state is incomplete, because the file that holds it has failed."""
        self.cell.check_offload()

    def check_ranks_agree(self) -> None:
        """Raise on every rank if their optimizers differ. All must call this together."""
        self.cell.check_ranks_agree()

    def cycle_momentum(self, schedule: nn.Cell) -> None:
        """Have β₁, or the momentum, follow a schedule."""
        self.cell.cycle_momentum(schedule)

    def warn_of_format_1_momenta(self) -> None:
        """The runs that wrote that format cycled every group's momentum with the first cycle."""
        places = self.cell.settings.momenta
        first = next((place for place in places if place >= 0), None)
        cycling = (e for e in self.cell.entries if e.cycles and has_momentum(e.rule))
        others = [entry.name for entry in cycling if places[entry.index] != first]
        if first is not None and others:
            warnings.warn(
                f"the saved run cycled the momentum of every group, but that of {others[0]} no "
                "longer follows the cycle, since its group has an lr of its own; to go on as "
                "before, call optimizer.cycle_momentum(one_cycle.momentum_schedule) before the "
                "step is built",
                stacklevel=2,
            )


class StockAdapter(Adapter):
    """Any other `nn.Optimizer`. It has no masters, and wants each gradient in its weight's type."""

    is_stock = True

    def _describe(self) -> None:
        self.layouts = [ShardLayout.whole(weight.shape) for weight in self.weights]
        self.declared_layouts, self.masters, self.first_step = {}, self.weights, 0
        self.native = choose_backend("auto") == "native"
        self.kind = f"nn.{type(self.cell).__name__}"
        for schedule in self.rates.schedules():
            if (momentum := getattr(schedule, "momentum_schedule", None)) is not None:
                self.cycle_momentum(momentum)
                break

    def state(self) -> list[tuple[Parameter, ShardLayout | None]]:
        others = {
            id(param) for param in (*self.weights, *self.rates.table.sources.get_parameters())
        }
        return [(param, None) for param in self.cell.get_parameters() if id(param) not in others]

    def state_names(self) -> list[str]:
        return [param.name for param, _ in self.state()]

    def rule_names(self) -> dict[str, str]:
        return {}

    def state_was_replaced(self) -> None:
        pass

    def check(self) -> None:
        pass

    def check_ranks_agree(self) -> None:
        pass

    def warn_of_format_1_momenta(self) -> None:
        pass

    def cycle_momentum(self, schedule: nn.Cell) -> None:
        warnings.warn(
            f"{type(self.cell).__name__} cannot cycle its momentum, so only its rate follows the "
            "schedule; pass cycle_momentum=False to say that this is meant",
            stacklevel=2,
        )


_PUBLIC_MODULES = ("ms_optim.optimizers", "ms_optim.engine")


def adapt(optimizer: nn.Optimizer) -> Adapter:
    return (
        Adapter(optimizer) if isinstance(optimizer, GroupedOptimizer) else StockAdapter(optimizer)
    )
