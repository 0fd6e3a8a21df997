"""Each group's rate: what it is, how to change it, and what a checkpoint keeps of it."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn

from .. import checks
from ..tensors import overwrite
from .arguments import DEFAULT, Group
from .rate_table import RateTable
from .reference_rate import reference_rate
from .sources import Source, UpdateIndex, declared_peak, peak_of


@dataclass
class _Group:
    """Its rate is `source` × `scale` × `factor`. The user gave the scale; the run the factor."""

    name: str
    parameters: list[Parameter]
    source: Source
    scale: float
    built_with: float | None  # the constant source's first value
    factor: float = 1.0
    shares: dict[int, float] = field(default_factory=dict)  # by place in the table


@dataclass(frozen=True)
class Following:
    """A separate schedule, read at `position`, and each constant's ratio to it."""

    schedule: Source
    position: Parameter
    ratios: dict[Source, float]
    constants: dict[Source, float]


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
        following: The separate schedule that a `TrainStep` has attached, if any.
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
        self.following: Following | None = None
        sources = _sources(optimizer)
        self._groups: dict[str, _Group] = {}
        owners = []
        for param, source, given in zip(optimizer.parameters, sources, groups or _stock(sources)):
            if given.name not in self._groups:
                first = None if source.scheduled else source.at(None)
                self._groups[given.name] = _Group(given.name, [], source, given.lr_scale, first)
            owners.append(self._groups[given.name])
            owners[-1].parameters.append(param)
        self._owners, self._parameters = tuple(owners), tuple(optimizer.parameters)

        parts = _numbered([(owner.name, share) for owner, share in zip(owners, shares)])
        self.places = tuple(parts[owner.name, share] for owner, share in zip(owners, shares))
        for (name, share), place in parts.items():
            self._groups[name].shares[place] = share
        distinct = _numbered(sources)
        source_places = [distinct[self._groups[name].source] for name, _ in parts]
        self.table = RateTable(index, list(distinct), source_places)
        for group in self._groups.values():
            if len(group.shares) == 1:
                ((place, share),) = group.shares.items()
                group.scale, group.shares = group.scale * share, {place: 1.0}
            self._change(group, 1.0)

    def __getitem__(self, name: str) -> float:
        group = self._group(name)
        return self._unchanged(group) * group.factor

    def __setitem__(self, name: str, rate: float) -> None:
        group, rate = self._group(name), checks.number(f"the rate of {name!r}", rate)
        if self._owns_constant(group) and group.scale:
            self._set_constant(group.source, rate / group.scale)
            self._change(group, 1.0)
        elif unchanged := self._unchanged(group):
            self._check_changeable(group)
            self._change(group, checks.number(f"the factor of {name!r}", rate / unchanged))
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
            if self._owns_constant(group):
                self._set_constant(group.source, group.source.at(None) * own)
            else:
                self._change(group, group.factor * own)

    @property
    def used(self) -> dict[str, float]:
        """The rates of a `TrainStep`'s latest update, or 0 before there was one.

        Where `adamw_lr_scale` gives a group two rates, the second is named "NAME.adamw".
        """
        return {label: float(used.asnumpy()) for label, used in self._labelled().items()}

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
        rates = {name: self._constant(group) for name, group in self._groups.items()}
        # The optimizer's own rate may have been set since it was built.
        inheriting = (g for g in self._groups.values() if _same(g.built_with, self._default))
        default = next((rates[group.name] for group in inheriting), self._default)
        if schedule is None:  # any of the rates will do, since the others keep their ratio to it
            return next((r for r in rates.values() if r and _same(r, default)), max(rates.values()))
        return reference_rate(rates, default, lambda: peak_of(schedule))

    def follow(self, schedule: nn.Cell | None, position: Parameter) -> None:
        """Put the constants under a separate schedule, or free them from the one before."""
        before, following = self.following, None
        if schedule is not None:
            reference = self.reference(schedule)
            constants = {group.source: self._constant(group) for group in self._groups.values()}
            ratios = {s: c / reference if c != reference else 1.0 for s, c in constants.items()}
            following = Following(Source(schedule), position, ratios, constants)
        self.following = following
        for group in self._groups.values() if before else ():
            assert before is not None
            self._set_constant(group.source, before.constants[group.source])
            if self._stock and following is None:
                self._set_constant(group.source, group.source.at(None) * group.factor)
                self._change(group, 1.0)

    def schedules(self) -> list[nn.Cell | None]:
        """For each parameter, the optimizer's own schedule, if it has one."""
        return [group.source.value if group.source.scheduled else None for group in self._owners]

    def describe(self, index: int) -> str:
        """A parameter's rate, for a summary."""
        group = self._owners[index]
        factor = group.scale * group.factor * group.shares[self.places[index]]
        schedule = group.source
        if self.following:
            schedule, factor = self.following.schedule, factor * self.following.ratios[group.source]
        if not schedule.scheduled:
            return f"{schedule.at(None) * factor:.6g}"
        return schedule.describe() + ("" if factor == 1 else f" x {factor:.6g}")

    def saved(self) -> dict[str, Any]:
        """For a checkpoint, as JSON: how each group was set up, and what the run made of that."""
        groups = [
            {
                "parameters": [param.name for param in group.parameters],
                "settings": self._settings(group),
                "constant": self._constant(group) if self._is_constant(group) else None,
                "factor": group.factor,
            }
            for group in self._groups.values()
        ]
        rates = [float(used.asnumpy()) for used in self.table.used]
        pairs = zip(self._parameters, self.places)
        used = {param.name: rates[place] for param, place in pairs if math.isfinite(rates[place])}
        return {"groups": groups, "used": used}

    def restore(self, saved: Mapping[str, Any] | None, format1: Mapping[str, float]) -> None:
        """Take back what the run had changed, for each group whose settings are still the same.

        Args:
            saved: From `saved()`. Groups are matched by their parameters' names.
            format1: The constants by their Parameters' names, from a checkpoint without `saved`.
        """
        if saved is None:
            self._restore_format1(format1)
            return
        records = {name: group for group in saved["groups"] for name in group["parameters"]}
        has_run = any(self.used.values())
        for group in self._groups.values():
            found = [records[param.name] for param in group.parameters if param.name in records]
            if not found or any(record["settings"] != self._settings(group) for record in found):
                continue
            states = {(record["constant"], record["factor"]) for record in found}
            if len(states) > 1:
                warnings.warn(
                    f"the saved run had changed the rates of the parameters of {group.name!r} in "
                    f"different ways, and one group cannot; it goes on at {self[group.name]:g}",
                    stacklevel=2,
                )
                continue
            ((constant, factor),) = states
            # A rate that was set between building and loading is the user's, and stays.
            if has_run or factor != 1 or constant not in (None, group.built_with):
                if constant is not None:
                    self._set_constant(group.source, constant)
                self._change(group, factor)
        for place, param in dict(zip(self.places, self._parameters)).items():
            overwrite(self.table.used[place], Tensor(saved["used"].get(param.name, 0), ms.float32))

    def _restore_format1(self, saved: Mapping[str, float]) -> None:
        """It names rates by position, and does not say who changed one. The lower is the safer."""
        sources = {
            g.source.value.name: g.source for g in self._groups.values() if self._is_constant(g)
        }
        present = {name: source.at(None) for name, source in sources.items()}
        if sorted(present.values()) == sorted(saved.values()):
            return
        for name, rate in present.items():
            if saved.get(name, rate) != rate:
                chosen = min(saved[name] or rate, rate)
                self._set_constant(sources[name], chosen)
                warnings.warn(
                    f"the checkpoint has {name} at {saved[name]:g} and the optimizer at {rate:g}; "
                    f"its old format does not say which is meant, so training goes on at "
                    f"{chosen:g}; set step.rates to choose",
                    stacklevel=3,
                )

    def _group(self, name: str) -> _Group:
        if name not in self._groups:
            raise KeyError(f"no group is named {name!r}; there are {list(self._groups)}")
        return self._groups[name]

    def _labelled(self) -> dict[str, Parameter]:
        return {
            group.name + ("" if share == 1 else ".adamw"): self.table.used[place]
            for group in self._groups.values()
            for place, share in group.shares.items()
        }

    def _settings(self, group: _Group) -> list[Any]:
        """What the user chose for a group, in terms that do not depend on the other groups."""
        schedule, ratio = group.source, 1.0
        if self.following:
            schedule, ratio = self.following.schedule, self.following.ratios[group.source]
        if not schedule.scheduled:
            return [None, group.built_with, group.scale]
        peak = declared_peak(schedule.value)
        kind = [schedule.describe(), None if peak is None else f"{peak * ratio:.5g}"]
        return [kind, group.built_with, group.scale]

    def _is_constant(self, group: _Group) -> bool:
        return not (group.source.scheduled or self.following)

    def _owns_constant(self, group: _Group) -> bool:
        sharing = [other for other in self._groups.values() if other.source is group.source]
        return self._is_constant(group) and len(sharing) == 1

    def _constant(self, group: _Group) -> float:
        return self.following.constants[group.source] if self.following else group.source.at(None)

    def _unchanged(self, group: _Group) -> float:
        """The group's next rate without its factor."""
        if following := self.following:
            rate = following.schedule.at(following.position) * following.ratios[group.source]
        else:
            index = self.table.index.construct() if group.source.scheduled else None
            rate = group.source.at(index)
        return rate * group.scale

    def _check_changeable(self, group: _Group) -> None:
        if self._stock and group.source.scheduled:
            raise ValueError(
                f"the rate of {group.name!r} cannot be changed: a stock optimizer reads its own "
                "schedule; build it with a constant rate, and give the schedule to the TrainStep"
            )

    def _set_constant(self, source: Source, value: float) -> None:
        overwrite(source.value, Tensor(checks.number("the rate", value), ms.float32))

    def _change(self, group: _Group, factor: float) -> None:
        group.factor = factor
        for place, share in group.shares.items():
            self.table.set_multiplier(place, group.scale * share * factor)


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
