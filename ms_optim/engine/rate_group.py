"""One group's rate, as Python reads and changes it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import mindspore as ms
from mindspore import Parameter, Tensor

from .. import checks
from ..tensors import overwrite
from .rate_table import RateTable
from .sources import Source


@dataclass(frozen=True)
class Following:
    """A separate schedule, read at `position`, times `ratio`, has taken the place of `constant`."""

    schedule: Source
    position: Parameter
    ratio: float
    constant: float


@dataclass
class RateGroup:
    """Its rate is `source` × `scale` × `factor`. The user gave the scale, and the run the factor.

    Attributes:
        parameters: Its parameters, each with the place of its rate in the table.
        shares: By those places, the share of the group's rate that is there.
        shares_source: Whether another group has the same source.
        built_with: A constant source's first value.
    """

    name: str
    table: RateTable
    source: Source
    scale: float
    parameters: list[tuple[Parameter, int]]
    shares: dict[int, float]
    shares_source: bool
    factor: float = 1.0
    following: Following | None = None
    built_with: float | None = field(init=False)

    def __post_init__(self) -> None:
        self.built_with = None if self.source.scheduled else self.constant
        if len(self.shares) == 1:
            ((place, share),) = self.shares.items()
            self.scale, self.shares = self.scale * share, {place: 1.0}

    @property
    def driver(self) -> tuple[Source, float]:
        """The schedule or constant that the rate is a multiple of, and that multiple."""
        if self.following:
            return self.following.schedule, self.following.ratio
        return self.source, 1.0

    @property
    def is_constant(self) -> bool:
        return not self.driver[0].scheduled

    @property
    def owns_constant(self) -> bool:
        return self.is_constant and not self.shares_source

    @property
    def constant(self) -> float:
        """The value of a constant source, apart from any separate schedule."""
        return self.following.constant if self.following else self.source.at(None)

    def unchanged_rate(self) -> float:
        """The next update's rate without the factor."""
        if self.is_constant:
            return self.constant * self.scale
        source, ratio = self.driver
        index = self.following.position if self.following else self.table.index.construct()
        return source.at(index) * ratio * self.scale

    def describe(self, place: int) -> str:
        source, ratio = self.driver
        factor = ratio * self.scale * self.factor * self.shares[place]
        if self.is_constant:
            return f"{self.constant * factor:.6g}"
        return source.describe() + ("" if factor == 1 else f" x {factor:.6g}")

    def set_constant(self, value: float) -> None:
        value = checks.number(f"the rate of {self.name!r}", value)
        overwrite(self.source.value, Tensor(value, ms.float32))

    def set_factor(self, factor: float) -> None:
        self.factor = checks.number(f"the factor on the rate of {self.name!r}", factor)
        for place, share in self.shares.items():
            self.table.set_multiplier(place, self.scale * share * factor)


def lead_group(groups: Collection[RateGroup]) -> RateGroup:
    """Of groups with constant rates, the first without an `lr` of its own, or else the first.

    It is the one that a separate schedule stood for in every run that wrote format 1.
    """
    inheriting = (group for group in groups if "_group_" not in group.source.value.name)
    return next(inheriting, next(iter(groups)))
