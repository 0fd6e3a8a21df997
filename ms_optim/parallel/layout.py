"""Where one rank's shard of a parameter lies in the whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import groups


@dataclass(frozen=True)
class Shard:
    """How a parameter is spread: cut along `tp_dim`, unless -1, and each part's rows in `op`.

    Attributes:
        tp: The number of parts, if it is not the model's tensor-parallel size, as for experts.
    """

    tp_dim: int = -1
    op: int = 1
    tp: int | None = None


@dataclass(frozen=True)
class ShardLayout:
    """One parameter, as one rank holds it.

    The whole is cut into `tp` parts along `tp_dim`, and each part into `op` shards along
    dimension 0. The `tp * op` shards lie on consecutive ranks, the part changing fastest, and this
    pattern repeats until `ranks` is full.

    Attributes:
        local_shape: The shape of a shard.
        rank: The rank that this layout describes.
        ranks: All ranks that hold some of the parameter.
        tp: The number of tensor-parallel parts.
        tp_dim: The dimension that they are cut along.
        op: The number of optimizer-parallel shards of each part.
        whole_matrices: Whether every shard consists of whole matrices, as with experts.
    """

    local_shape: tuple[int, ...]
    rank: int
    ranks: range
    tp: int = 1
    tp_dim: int = 0
    op: int = 1
    whole_matrices: bool = False

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "ShardLayout":
        """The layout of a parameter that every rank holds in full."""
        return cls(tuple(shape), groups.rank(), groups.stage_ranks())

    @property
    def shards(self) -> int:
        """How many shards make one whole."""
        return self.tp * self.op

    @property
    def sharded(self) -> bool:
        """Whether this rank holds less than the whole."""
        return self.shards > 1

    @property
    def by_rows(self) -> bool:
        """Whether a shard is one range of the first dimension."""
        return self.tp == 1 or self.tp_dim == 0

    @property
    def gathered(self) -> bool:
        """Whether Muon must put the shards together before it orthogonalises."""
        return self.sharded and not self.whole_matrices

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the unsharded parameter."""
        return tuple(
            size * (self.tp if dim == self.tp_dim else 1) * (self.op if dim == 0 else 1)
            for dim, size in enumerate(self.local_shape)
        )

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes this rank's shard out of the whole."""
        shard, part = divmod(self._place, self.tp)
        steps = [part if dim == self.tp_dim else 0 for dim in range(len(self.local_shape))]
        if steps:
            steps[0] = steps[0] * self.op + shard
        return tuple(slice(n * size, (n + 1) * size) for n, size in zip(steps, self.local_shape))

    @property
    def replicas(self) -> tuple[int, ...]:
        """The ranks that hold this same shard, this one included, in rising order."""
        return tuple(self.ranks[self._place :: self.shards])

    @property
    def group(self) -> tuple[int, ...]:
        """The ranks whose shards together make one whole, this one included, in rising order."""
        first = self.rank - self._place
        return tuple(range(first, first + self.shards))

    @property
    def _place(self) -> int:
        return self.ranks.index(self.rank) % self.shards
