"""What is decided about each parameter when the optimizer is built."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ..model.pieces import Splitter, StoredMatrix
from ..model.routing import Route
from ..parallel import ShardLayout
from .rule import MatrixRule, Rule, Shape


@dataclass(frozen=True)
class Choice:
    """An optimizer's choice of a rule for one parameter.

    Attributes:
        rule: None for a parameter that gets no update.
        lr_scale: A factor for its rate.
        cycles: Whether a schedule that cycles the momentum applies to it.
    """

    rule: Rule | None
    reason: str = ""
    lr_scale: float = 1.0
    cycles: bool = True


@dataclass(frozen=True)
class Piece:
    """One result of a parameter's split.

    Attributes:
        shape: As the split gives it.
        batch: The same as (matrices, rows, columns).
        scale: What the transformed matrices are multiplied by.
        stored: Where each matrix lies in the parameter. None if no kernel can reach it there.
    """

    shape: Shape
    batch: Shape
    scale: float
    stored: tuple[StoredMatrix, ...] | None = None


@dataclass(frozen=True)
class Entry:
    """One parameter.

    Attributes:
        index: Its place among the optimizer's parameters.
        route: What it is in its network, if the optimizer was given one.
        decays: Whether weight decay applies.
        pieces: Under a `MatrixRule`, those of what one owner works on.
        keepers: With `shard_state`, the ranks that keep its state and update it.
    """

    index: int
    name: str
    dtype: Any
    rule: Any
    reason: str
    layout: ShardLayout
    route: Route | None = None
    decays: bool = True
    cycles: bool = True
    pieces: tuple[Piece, ...] = ()
    splitter: Splitter | None = None
    keepers: range | None = None

    @property
    def rule_name(self) -> str:
        return "no update" if self.rule is None else self.rule.name

    @property
    def needs_matrices(self) -> bool:
        return isinstance(self.rule, MatrixRule)

    @property
    def row_slot(self) -> str | None:
        return self.rule.row_slot if self.needs_matrices else None

    @property
    def updated_here(self) -> bool:
        return self.rule is not None and (self.keepers is None or self.layout.rank in self.keepers)

    @property
    def state_layout(self) -> ShardLayout:
        """The layout among the ranks that update it."""
        return self.layout if self.keepers is None else replace(self.layout, ranks=self.keepers)

    @property
    def row_shape(self) -> tuple[int, int]:
        """The shape of the row state: for each matrix of a batch, the rows of all pieces."""
        counts = {piece.batch[0] for piece in self.pieces}
        lead = counts.pop() if len(counts) == 1 else 1
        return lead, sum(piece.batch[0] * piece.batch[1] for piece in self.pieces) // lead

    @property
    def size(self) -> int:
        """The elements of a shard."""
        return math.prod(self.layout.local_shape)

    @property
    def cost(self) -> float:
        """The iteration's work, up to a constant."""
        batches = [(piece.batch[0], *sorted(piece.batch[1:])) for piece in self.pieces]
        return float(sum(n * short**2 * (2 * long + short) for n, short, long in batches))
