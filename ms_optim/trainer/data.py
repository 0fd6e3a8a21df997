"""A data set as the same batches on every run, so that a run can resume at any of them."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import mindspore.dataset as ds
import numpy as np
from mindspore import Tensor, nn

from .. import checks


class Loader:
    """This rank's batches of a `mindspore.dataset` pipeline or a Python sequence.

    Args:
        batch_size: Items to stack into a batch. With None, the items are batches already.
        share: This rank's place among the data-parallel ranks, and their number.
        even: Leave out the last few items, so that all ranks take the same number of steps.
    """

    def __init__(
        self,
        dataset: Any,
        model: nn.Cell,
        batch_size: int | None,
        *,
        share: tuple[int, int],
        even: bool = True,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
    ) -> None:
        self.dataset, self._piped = dataset, isinstance(dataset, ds.Dataset)
        self.batch_size = None if batch_size is None else checks.integer("batch_size", batch_size)
        self.shuffle = checks.flag("shuffle", shuffle)
        self.seed = checks.integer("seed", seed, minimum=0)
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not self._piped and (not indexed or isinstance(dataset, str | Mapping)):
            raise TypeError(
                "the data set must be a mindspore.dataset pipeline or a sequence, but got "
                f"{type(dataset).__name__}"
            )
        if self._piped and shuffle:
            raise ValueError("shuffle is for a sequence; give a pipeline its own shuffle()")
        self._size = dataset.get_dataset_size() if self._piped else len(dataset)
        if not self._size:
            raise ValueError("the data set is empty")
        self._place, self._shares = (0, 1) if self._piped and dataset.is_sharded() else share
        usable = self._size - self._size % self._shares if even else self._size
        self._items = len(range(self._place, usable, self._shares))
        if checks.flag("drop_last", drop_last):
            self._items -= self._items % (batch_size or 1)
        if even and not self._items:
            raise ValueError(
                f"the data set's {self._size} item(s) leave no batch for each of {self._shares} "
                "rank(s)"
            )
        self._signature = inspect.signature(model.construct)
        self._by_name = True
        if self._piped:
            columns = dataset.get_col_names()
            takes_any = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())
            self._by_name = takes_any or bool(set(columns) & set(self._signature.parameters))
        self._check(model, self._row(dict.fromkeys(columns)) if self._piped else dataset[0])

    def __len__(self) -> int:
        return math.ceil(self._items / (self.batch_size or 1))

    def __iter__(self) -> Iterator[Any]:
        return self.batches(0)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """An epoch's batches, from the `start`th on."""
        first = self._place + start * (self.batch_size or 1) * self._shares
        own = first, self._place + self._items * self._shares, self._shares
        if self._piped:
            items: Iterator[Any] = map(self._row, islice(self._rows(epoch), *own))
        else:
            order: Any = range(self._size)
            if self.shuffle:
                order = np.random.default_rng([self.seed, epoch]).permutation(self._size)
            items = (self.dataset[int(index)] for index in order[slice(*own)])
        if self.batch_size is None:
            yield from items
        while group := list(islice(items, self.batch_size)):
            yield _stack(group)

    def _rows(self, epoch: int) -> Iterator[dict[str, Any]]:
        # A pipeline draws its order from the global seed as its iterator is made. The public
        # setter would also reseed NumPy and Python.
        config = ds.config._config
        before = config.get_seed()
        config.set_seed(int(np.random.default_rng([before, self.seed, epoch]).integers(2**31)))
        try:
            yield from self.dataset.create_dict_iterator(num_epochs=1, output_numpy=True)
        finally:
            config.set_seed(before)

    def _row(self, row: dict[str, Any]) -> Any:
        if self._by_name:
            return row
        values = tuple(row[name] for name in self.dataset.get_col_names())
        return values[0] if len(values) == 1 and isinstance(values[0], Mapping) else values

    def _check(self, model: nn.Cell, item: Any) -> None:
        if self._piped and len(item) == 1 and not self._by_name:
            return  # one column may hold a dict
        positional, named = arguments(item)
        try:
            self._signature.bind_partial(*positional, **named)  # names an unknown key first
            self._signature.bind(*positional, **named)
        except TypeError as error:
            raise TypeError(
                f"the data set's items do not fit {type(model).__name__}.construct"
                f"{self._signature}: {error}"
            ) from None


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
        raise ValueError(f"the items' field {name} cannot form a batch: {error}") from None
    if type(values[0]) in (float, int, list):  # Python's numbers have no type of their own
        narrower = {"float64": np.float32, "int64": np.int32}
        return stacked.astype(narrower.get(stacked.dtype.name, stacked.dtype))
    return stacked
