"""Declarations of weights that hold several matrices, and the graph code that cuts them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mindspore import Tensor, nn, ops

from .. import checks

Shape = tuple[int, ...]
# A weight is viewed in a 3-D shape and cut into sizes along an axis; the last is the shape of a
# piece after its first dimension, or None to leave the pieces 3-D.
Cut = tuple[Shape, int, tuple[int, ...], Shape | None]


@dataclass(frozen=True)
class Fused:
    """A weight whose rows hold several matrices, such as `Fused((1, 1))` for gate and up.

    Attributes:
        parts: The matrices' numbers of rows, or numbers in the same ratio.
        groups: The rows come in this many groups, and each group holds a slice of every matrix.
    """

    parts: Sequence[int]
    groups: int = 1

    def cut(self, name: str, shape: Shape) -> Cut:
        if not isinstance(self.parts, list | tuple) or not self.parts:
            raise TypeError(f"{name}: Fused takes a tuple of sizes, but got {self.parts!r}")
        parts = [checks.integer(f"{name}: a part", part) for part in self.parts]
        groups = checks.integer(f"{name}: groups", self.groups)
        common = math.gcd(*parts)
        units = groups * sum(parts) // common
        if len(shape) != 2 or shape[0] % units:
            raise ValueError(
                f"{name}: shape {shape} cannot be split by rows into {groups} group(s) in the "
                f"ratio {tuple(parts)}"
            )
        sizes = tuple(part // common * shape[0] // units for part in parts)
        return (groups, -1, shape[1]), 1, sizes, (shape[1],)


@dataclass(frozen=True)
class Experts:
    """A weight that stacks `count` matrices along its first dimension, in 2-D or 3-D.

    Attributes:
        parts: Each expert is this many equal matrices, such as 2 for gate and up.
        by: Whether these are cut by "rows" or by "columns".
    """

    count: int
    parts: int = 1
    by: str = "rows"

    def cut(self, name: str, shape: Shape) -> Cut:
        count = checks.integer(f"{name}: the number of experts", self.count)
        parts = checks.integer(f"{name}: parts", self.parts)
        axis = 1 if checks.choice("by", self.by, ("rows", "columns")) == "rows" else 2
        if not ((len(shape) == 2 and shape[0] % count == 0) or shape[:-2] == (count,)):
            raise ValueError(f"{name}: shape {shape} does not stack {count} experts")
        view = (-1, math.prod(shape[:-1]) // count, shape[-1])
        if view[axis] % parts:
            raise ValueError(f"{name}: an expert's {view[axis]} {self.by} are not {parts} parts")
        return view, axis, (view[axis] // parts,) * parts, None


class Cutter(nn.Cell):
    """The protocol's split and merge, from each declared weight's `Cut` and shape."""

    def __init__(self, cuts: Mapping[str, tuple[Cut, Shape]]) -> None:
        super().__init__()
        self.cuts = {"": None, **cuts}  # graph mode cannot search an empty dict

    def split(self, name: str, tensor: Tensor) -> list[Tensor]:
        if name not in self.cuts:
            return [tensor]
        view, axis, sizes, row = self.cuts[name][0]  # type: ignore[index]
        pieces, start = [], 0
        for size in sizes:
            piece = ops.narrow(tensor.reshape(view), axis, start, size)
            pieces.append(piece if row is None else piece.reshape((-1,) + row))
            start += size
        return pieces

    def merge(self, name: str, pieces: list[Tensor]) -> Tensor:
        if name not in self.cuts:
            return pieces[0]
        (view, axis, _, row), shape = self.cuts[name]  # type: ignore[misc]
        if row is not None:
            pieces = [piece.reshape(view) for piece in pieces]
        return ops.concat(pieces, axis).reshape((-1,) + shape[1:])
