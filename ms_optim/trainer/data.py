"""A data set as the same batches on every run, so that a run can resume at any of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import mindspore.dataset as ds
import numpy as np
from mindspore import nn

from .. import checks
from .._mindspore.pipeline_seed import pipeline_seed
from .batches import Batcher
from .streams import Stream


def is_sequence(dataset: Any) -> bool:
    """Whether its items can be counted, and read in any order."""
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return indexed and not isinstance(dataset, ds.Dataset)


def loader(dataset: Any, model: nn.Cell, batch_size: int | None, **options: Any) -> Batcher:
    """A `Loader` for data whose items can be counted and skipped, and else a `Stream`."""
    indexed = is_sequence(dataset)
    iterable = indexed or hasattr(dataset, "__iter__") or callable(dataset)
    if not iterable or isinstance(dataset, str | bytes | Mapping):
        raise TypeError(
            "the data set must be a mindspore.dataset pipeline or a sequence, any other iterable "
            f"of items, or a function that returns one, but got {type(dataset).__name__}"
        )
    kind = Loader if indexed or isinstance(dataset, ds.Dataset) else Stream
    return kind(dataset, model, batch_size, **options)


class Loader(Batcher):
    """This rank's batches of a `mindspore.dataset` pipeline or a Python sequence.

    Args:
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
        collate_fn: Callable[[list], Any] | None = None,
    ) -> None:
        super().__init__(model, batch_size, collate_fn)
        self.dataset, self._piped = dataset, isinstance(dataset, ds.Dataset)
        self.shuffle = checks.flag("shuffle", shuffle)
        self.seed = checks.integer("seed", seed, minimum=0)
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
        self.length = math.ceil(self._items / (self.batch_size or 1))
        self._by_name = True
        if self._piped and collate_fn is None:
            columns, taken = dataset.get_col_names(), self.signature.parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in taken.values())
            self._by_name = takes_any or bool(set(columns) & set(taken))
            if self._by_name or len(columns) > 1:  # one column may hold a dict
                self.check(self._row(dict.fromkeys(columns)))
        elif collate_fn is None:
            self.check(dataset[0])

    def batches(self, epoch: int, start: int = 0) -> Iterator[Any]:
        first = self._place + start * (self.batch_size or 1) * self._shares
        own = first, self._place + self._items * self._shares, self._shares
        if self._piped:
            items: Iterator[Any] = map(self._row, islice(self._rows(epoch), *own))
        else:
            order: Any = range(self._size)
            if self.shuffle:
                order = np.random.default_rng([self.seed, epoch]).permutation(self._size)
            items = (self.dataset[int(index)] for index in order[slice(*own)])
        return self.collated(items)

    def _rows(self, epoch: int) -> Iterator[dict[str, Any]]:
        # A pipeline draws its order from the global seed as its iterator is made.
        random = np.random.default_rng([ds.config.get_seed(), self.seed, epoch])
        with pipeline_seed(int(random.integers(2**31))):
            yield from self.dataset.create_dict_iterator(num_epochs=1, output_numpy=True)

    def _row(self, row: dict[str, Any]) -> Any:
        if self._by_name:
            return row
        values = tuple(row[name] for name in self.dataset.get_col_names())
        return values[0] if len(values) == 1 and isinstance(values[0], Mapping) else values
