"""Finding out, once, what a model's split does to a parameter."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops

from .protocol import Merge, Split

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Pieces:
    """The result of a split.

    Attributes:
        shapes: Each piece's shape.
        places: For each piece, where each entry lies in the flattened parameter. None if that was
            not asked, or if the split does more than rearrange entries.
    """

    shapes: tuple[Shape, ...]
    places: tuple[np.ndarray, ...] | None


def probe(name: str, shape: Shape, split: Split, merge: Merge, *, trace: bool) -> Pieces:
    """Split and merge a stand-in of the parameter, and check the result."""
    size = math.prod(shape)
    if trace:
        marks = np.arange(size, dtype=np.float32 if size <= 1 << 24 else np.int32).reshape(shape)
    else:
        marks = np.zeros(shape, np.float32)
    try:
        with _uncompiled():
            pieces = split(name, Tensor.from_numpy(marks))
            listed = isinstance(pieces, list | tuple) and all(isinstance(p, Tensor) for p in pieces)
            merged = merge(name, list(pieces)) if listed and pieces else None
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name}: the model's split and merge fail on shape {shape}: {reason}"
        ) from error
    if not listed or not pieces:
        raise TypeError(f"{name}: the model's split must return a list of Tensors")
    shapes = tuple(tuple(piece.shape) for piece in pieces)
    if any(len(piece) < 2 or 0 in piece for piece in shapes):
        raise ValueError(f"{name}: the model's split gives {shapes}, which are not all matrices")
    if not isinstance(merged, Tensor) or tuple(merged.shape) != shape:
        got = tuple(merged.shape) if isinstance(merged, Tensor) else type(merged).__name__
        raise ValueError(
            f"{name}: the model's merge gives {got} for the pieces {shapes}, not {shape}"
        )
    if not trace or not np.array_equal(merged.asnumpy(), marks):
        return Pieces(shapes, None)
    places = tuple(piece.asnumpy() for piece in pieces)
    return Pieces(shapes, places if _is_rearrangement(places, marks) else None)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Run Cells and `ops.Morph` as plain Python, in either mode.

    MindFormers' splits make several of each per weight, and compiling one takes about 0.4 s.
    """
    before = nn.Cell.__call__, ops.Morph.__call__
    nn.Cell.__call__ = lambda cell, /, *inputs, **named: cell.construct(*inputs, **named)
    ops.Morph.__call__ = lambda morph, *inputs: morph.__morph_fn__(*inputs)
    try:
        yield
    finally:
        nn.Cell.__call__, ops.Morph.__call__ = before


def _is_rearrangement(places: Sequence[np.ndarray], marks: np.ndarray) -> bool:
    if len(places) == 1 and np.array_equal(places[0].reshape(-1), marks.reshape(-1)):
        return True
    found = np.concatenate([piece.reshape(-1) for piece in places])
    return np.array_equal(np.sort(found, kind="stable"), marks.reshape(-1))


def keep_whole(name: str, tensor: Tensor) -> list[Tensor]:
    return [tensor]


def only_piece(name: str, pieces: list[Tensor]) -> Tensor:
    return pieces[0]


class SomeExperts(nn.Cell):
    """A split written for all experts, made to take one rank's share by repeating that share."""

    def __init__(self, split: Split, merge: Merge, shards: int) -> None:
        super().__init__()
        self.split_all, self.merge_all, self.shards = split, merge, shards

    def split(self, name: str, tensor: Tensor) -> list[Tensor]:
        return [self.share(piece) for piece in self.split_all(name, self.repeat(tensor))]

    def merge(self, name: str, pieces: list[Tensor]) -> Tensor:
        return self.share(self.merge_all(name, [self.repeat(piece) for piece in pieces]))

    def repeat(self, tensor: Tensor) -> Any:
        return ops.concat((tensor,) * self.shards)

    def share(self, tensor: Tensor) -> Tensor:
        return tensor[: tensor.shape[0] // self.shards]
