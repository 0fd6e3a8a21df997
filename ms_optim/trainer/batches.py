"""Items as batches, and a batch as a model's arguments."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from .. import checks


class Batcher:
    """What the loaders share.

    Args:
        batch_size: Items to make a batch of. With None, the items are batches already.
        collate_fn: From a list of items to a batch. By default, each field is stacked.

    Attributes:
        length: The batches of an epoch, or None if that is not known beforehand.
        once: The data is an iterator, such as a generator, which has one epoch and no way back.
    """

    length: int | None = None
    once = False

    def __init__(
        self, model: nn.Cell, batch_size: int | None, collate_fn: Callable[[list], Any] | None
    ) -> None:
        self.batch_size = None if batch_size is None else checks.integer("batch_size", batch_size)
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function of a list of items, not {collate_fn!r}")
        if collate_fn is not None and batch_size is None:
            raise ValueError("collate_fn needs batch_size, the number of items that it gets")
        self.collate_fn = collate_fn
        self.signature, self._model_name = inspect.signature(model.construct), type(model).__name__
        self._checked = False

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the data set is an iterable of unknown length")
        return self.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self.batches(0)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """An epoch's batches, from the `start`th on."""
        raise NotImplementedError

    def mark(self) -> Any:
        """A JSON value by which `resume` can tell whether the data is the same, or None."""

    def resume(self, mark: Any) -> None:
        """Expect the next epoch that begins in its middle to have the `mark` there."""

    def check_resumable(self, checkpoint: str) -> None:
        """Raise if this data cannot go on from a place that a checkpoint names."""

    def collated(self, items: Iterator[Any], drop_last: bool = False) -> Iterator[Any]:
        while group := list(islice(items, self.batch_size or 1)):
            if drop_last and len(group) < (self.batch_size or 1):
                return
            batch = group[0] if self.batch_size is None else (self.collate_fn or _stack)(group)
            if not self._checked:
                self.check(batch)
            yield batch

    def check(self, batch: Any) -> None:
        """Refuse a batch, or an item, that the model does not take."""
        what = "the data set's items" if self.collate_fn is None else "collate_fn's batches"
        if batch is None:
            raise TypeError(f"{what} must be dicts, tuples or arrays, but one is None")
        positional, named = arguments(batch)
        try:
            self.signature.bind_partial(*positional, **named)  # names an unknown key first
            self.signature.bind(*positional, **named)
        except TypeError as error:
            raise TypeError(
                f"{what} do not fit {self._model_name}.construct{self.signature}: {error}"
            ) from None
        self._checked = True


def arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as the model's positional and keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def size_of(batch: Any) -> int:
    """The number of items in a batch, going by its first array."""
    positional, named = arguments(batch)
    shapes = (getattr(value, "shape", ()) for value in (*positional, *named.values()))
    return next((shape[0] for shape in shapes if shape), 1)


def _stack(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        if any(item.keys() != first.keys() for item in items):
            raise ValueError(f"the items of a batch differ in their keys; one has {list(first)}")
        return {key: _column(repr(key), [item[key] for item in items]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_column(str(n), column) for n, column in enumerate(zip(*items, strict=True)))
    return _column("0", items)


def _column(name: str, values: Sequence[Any]) -> np.ndarray:
    arrays = [value.asnumpy() if isinstance(value, Tensor) else value for value in values]
    try:
        stacked = np.stack(arrays)
    except ValueError as error:
        raise ValueError(
            f"the items' field {name} cannot form a batch: {error}; pass a collate_fn"
        ) from None
    if type(values[0]) in (float, int, list):  # Python's numbers have no type of their own
        narrower = {"float64": np.float32, "int64": np.int32}
        return stacked.astype(narrower.get(stacked.dtype.name, stacked.dtype))
    return stacked
