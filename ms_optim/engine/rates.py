"""Each group's rate: what it is, and how to change it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mindspore import Parameter, nn

from .. import checks
from . import format1_rates, saved_rates
from .arguments import DEFAULT, Group
from .rate_group import Following, RateGroup, lead_group
from .rate_table import RateTable
from .reference_rate import reference_rate
from .sources import Source, UpdateIndex, peak_of


class Rates(Mapping[str, float]):
    """The rate of each group's next update, by the group's name.

    >>> optimizer.rates["default"] = 1e-3
    >>> optimizer.rates.scale(0.5)

    Neither compiles anything. Under a schedule, the rate goes on from there in proportion.

    Args:
        optimizer: Ours or a stock one. Users get its `Rates` from `optimizer.rates` or
            `step.rates`.
        groups: Each parameter's group. None for a stock optimizer.
        shares: Each parameter's share of its group's rate: Muon's `adamw_lr_scale`, or 1.
        default: The optimizer's `learning_rate`, if that was a number.

    Attributes:
        table: The Cell that evaluates the rates.
        places: For each parameter, the place of its rate in the table.
    """

    def __init__(
        self,
        optimizer: nn.Optimizer,
        index: UpdateIndex,
        groups: Sequence[Group] | None,
        shares: Sequence[float],
        default: float | None,
    ) -> None:
        self._stock, self._default = groups is None, default
        sources = _sources(optimizer)
        groups = groups or _stock(sources)
        source_of = {group.name: source for group, source in zip(groups, sources)}
        scale_of = {group.name: group.lr_scale for group in groups}
        keys = [(group.name, share) for group, share in zip(groups, shares)]
        parts, distinct = _numbered(keys), _numbered(sources)
        self.places = tuple(parts[key] for key in keys)
        self.table = RateTable(
            index,
            list(distinct),
            places=[distinct[source_of[name]] for name, _ in parts],
            factors=[scale_of[name] * share for name, share in parts],
        )

        members: dict[str, list[tuple[Parameter, int]]] = {name: [] for name in source_of}
        for group, param, place in zip(groups, optimizer.parameters, self.places):
            members[group.name].append((param, place))
        users = Counter(source_of.values())
        self._groups = {
            name: RateGroup(
                name,
                self.table,
                source_of[name],
                scale,
                members[name],
                shares={place: share for (own, share), place in parts.items() if own == name},
                shares_source=users[source_of[name]] > 1,
            )
            for name, scale in scale_of.items()
        }
        self._owners = tuple(self._groups[group.name] for group in groups)

    def __getitem__(self, name: str) -> float:
        group = self._group(name)
        return group.unchanged_rate() * group.factor

    def __setitem__(self, name: str, rate: float) -> None:
        group, rate = self._group(name), checks.number(f"the rate of {name!r}", rate)
        self._check_changeable(group)
        if group.owns_constant and group.scale:
            group.set_constant(rate / group.scale)
            group.set_factor(1.0)
        elif unchanged := group.unchanged_rate():
            group.set_factor(rate / unchanged)
        elif rate:
            raise ValueError(
                f"the rate of {name!r} is a multiple of a schedule, learning_rate or lr_scale that "
                f"is now 0, so it cannot be set to {rate:g}; rates.scale() works at any time"
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return f"Rates({', '.join(f'{name}={rate:g}' for name, rate in self.items())})"

    def scale(self, factor: float, name: str | None = None, minimum: float = 0.0) -> None:
        """Multiply all rates, or one group's, from now on, but lower none below `minimum`."""
        factor, minimum = checks.number("factor", factor), checks.number("minimum", minimum)
        groups = list(self._groups.values()) if name is None else [self._group(name)]
        for group in groups:
            self._check_changeable(group)
        for group in groups:
            own = factor
            if minimum and factor < 1:
                rate = self[group.name]
                own = max(factor, minimum / rate) if rate > minimum else 1.0
            if group.owns_constant:
                group.set_constant(group.constant * own)
            else:
                group.set_factor(group.factor * own)

    @property
    def used(self) -> dict[str, float]:
        """The rates of a `TrainStep`'s latest update, or 0 before there was one.

        Where `adamw_lr_scale` gives a group two rates, the second is named "NAME.adamw".
        """
        return {
            group.name + ("" if share == 1 else ".adamw"): float(self.table.used[place].asnumpy())
            for group in self._groups.values()
            for place, share in group.shares.items()
        }

    @property
    def first_used(self) -> float:
        """The first parameter's rate in a `TrainStep`'s latest update."""
        return float(self.table.used[self.places[0]].asnumpy())

    def reference(self, schedule: nn.Cell | None = None) -> float:
        """The constant rate that a separate schedule stands for, or should be built from."""
        if any(group.source.scheduled for group in self._groups.values()):
            raise ValueError(
                "the optimizer already has a rate schedule; build it with a constant "
                "learning_rate, or give no second schedule"
            )
        rates = {name: group.constant for name, group in self._groups.items()}
        # The optimizer's own rate may have been set since it was built.
        inheriting = (g for g in self._groups.values() if _same(g.built_with, self._default))
        default = next((rates[group.name] for group in inheriting), self._default)
        if schedule is None:  # any of the rates will do, since the others keep their ratio to it
            return next((r for r in rates.values() if r and _same(r, default)), max(rates.values()))
        lead = lead_group(self._groups.values()).name
        return reference_rate(rates, default, lead, lambda: peak_of(schedule))

    def follow(self, schedule: nn.Cell | None, position: Parameter) -> list[float]:
        """Put the constants under a separate schedule, or free them from the one before.

        Returns the ratio to the schedule of each of the table's sources.
        """
        reference = None if schedule is None else self.reference(schedule)
        for group in self._groups.values():
            if group.following:
                group.set_constant(group.constant)
                group.following = None
                if self._stock and reference is None:  # it reads nothing but the constant
                    group.set_constant(group.constant * group.factor)
                    group.set_factor(1.0)
        if reference is None:
            return []
        ratios, source = {}, Source(schedule)
        for group in self._groups.values():
            ratio = 1.0 if group.constant == reference else group.constant / reference
            group.following = Following(source, position, ratio, group.constant)
            ratios[group.source] = ratio
        return [ratios[source] for source in self.table.sources]

    def schedules(self) -> list[nn.Cell | None]:
        """For each parameter, the optimizer's own schedule, if it has one."""
        return [group.source.value if group.source.scheduled else None for group in self._owners]

    def describe(self, index: int) -> str:
        """A parameter's rate, for a summary."""
        return self._owners[index].describe(self.places[index])

    def saved(self) -> dict[str, Any]:
        """For a checkpoint, as JSON: how each group was set up, and what the run made of that."""
        return saved_rates.record(self._groups.values())

    def restore(
        self, saved: Mapping[str, Any] | None, format1: Mapping[str, float], position: int = 0
    ) -> None:
        """Take back what the run had changed, for each group whose settings are still the same.

        Args:
            saved: From `saved()`. Groups are matched by their parameters' names.
            format1: The constants by their Parameters' names, from a checkpoint without `saved`.
            position: Where that checkpoint's run read its separate schedule.
        """
        groups, has_run = self._groups.values(), any(self.used.values())
        if saved is None:
            format1_rates.restore(groups, format1, position, has_run)
        else:
            saved_rates.restore(groups, saved, has_run)

    def _group(self, name: str) -> RateGroup:
        if name not in self._groups:
            raise KeyError(f"no group is named {name!r}; there are {list(self._groups)}")
        return self._groups[name]

    def _check_changeable(self, group: RateGroup) -> None:
        if self._stock and group.source.scheduled:
            raise ValueError(
                f"the rate of {group.name!r} cannot be changed: a stock optimizer reads its own "
                "schedule; build it with a constant rate, and give the schedule to the TrainStep"
            )


def rates_of(optimizer: nn.Optimizer) -> Rates:
    """The `Rates` of any optimizer. A stock one gets them when it is first asked."""
    own = vars(optimizer)
    if isinstance(own.get("rates"), Rates):
        return own["rates"]
    if "ms_optim_rates" not in own:
        default = getattr(optimizer, "init_learning_rate", None)
        for source in _sources(optimizer):
            if not source.scheduled and source.value.name.endswith("learning_rate"):
                default = source.at(None)
        own["ms_optim_rates"] = Rates(
            optimizer,
            UpdateIndex(optimizer.global_step),
            None,
            [1.0] * len(optimizer.parameters),
            float(default) if isinstance(default, int | float) else None,
        )
    return own["ms_optim_rates"]


def _sources(optimizer: nn.Optimizer) -> list[Source]:
    """Each parameter's source. Those that share a constant or a schedule share the object."""
    given = optimizer.learning_rate
    given = list(given) if optimizer.is_group_lr else [given] * len(optimizer.parameters)
    sources: dict[int, Source] = {}
    for param, value in zip(optimizer.parameters, given):
        if id(value) not in sources:
            # Beside a schedule, a constant is wrapped in a Cell that rounds it to steps of 1e-7.
            inner = optimizer.get_lr_parameter(param)
            is_constant = isinstance(inner, Parameter) and inner.ndim == 0
            sources[id(value)] = Source(inner if is_constant else value)
    return [sources[id(value)] for value in given]


def _stock(sources: Sequence[Source]) -> list[Group]:
    """A stock optimizer does not keep its groups, so each of its sources counts as one."""
    distinct = _numbered(sources)
    names = {}
    for source, number in distinct.items():
        if len(distinct) == 1:
            names[source] = DEFAULT
        elif source.scheduled:
            names[source] = f"schedule{number}"
        else:
            _, numbered, place = source.value.name.rpartition("_group_")
            names[source] = f"group{place}" if numbered else DEFAULT
    return [Group(names[source]) for source in sources]


def _numbered(values: Sequence[Any]) -> dict[Any, int]:
    return {value: number for number, value in enumerate(dict.fromkeys(values))}


def _same(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-6)
