"""What is decided about each parameter when the optimizer is built."""

from dataclasses import dataclass

from ..model.protocol import Merge, Split
from ..parallel import ShardLayout

Shape = tuple[int, ...]
Run = tuple[int, int, int]  # rows that are evenly spaced in a parameter: offset, count, stride


@dataclass(frozen=True)
class Piece:
    """One result of a parameter's split.

    Attributes:
        shape: As the split gives it.
        batch: The same as (matrices, rows, columns).
        scale: What the orthogonalised matrices are multiplied by.
        runs: For each matrix, where its rows lie in the parameter. None if that is not known.
    """

    shape: Shape
    batch: Shape
    scale: float
    runs: tuple[tuple[Run, ...], ...] | None


@dataclass(frozen=True)
class Entry:
    """One parameter. `rule` is "muon", "adam", "lamb" or "none", and `reason` says why."""

    name: str
    rule: str
    reason: str
    layout: ShardLayout
    pieces: tuple[Piece, ...] = ()
    split: Split | None = None
    merge: Merge | None = None

    @property
    def neurons(self) -> tuple[int, int]:
        """The shape of NorMuon's state: for each matrix of a batch, the rows of all pieces."""
        counts = {piece.batch[0] for piece in self.pieces}
        lead = counts.pop() if len(counts) == 1 else 1
        return lead, sum(piece.batch[0] * piece.batch[1] for piece in self.pieces) // lead

    @property
    def cost(self) -> float:
        """The iteration's work, up to a constant."""
        batches = (piece.batch for piece in self.pieces)
        return float(sum(n * rows * columns * min(rows, columns) for n, rows, columns in batches))
