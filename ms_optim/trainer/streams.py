"""Data that can only be read from its start: any iterable, or a function that returns one."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from .. import checks
from .batches import Batcher

_REMEDY = (
    "pass an iterable that gives the same items each time, or a function that returns one; "
    "trainer.step.load_checkpoint loads everything but the place in the data"
)


class Stream(Batcher):
    """This rank's batches of an iterable. Every rank reads it all, and keeps every n-th item.

    The arguments are a `Loader`'s. An iterable with a method `set_epoch` is told each epoch.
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
        if checks.flag("shuffle", shuffle):
            raise ValueError("shuffle is for a sequence; an iterable must shuffle itself")
        self.dataset, self.once = dataset, isinstance(dataset, Iterator)
        self._share, self._even = share, even
        self._drop_last = checks.flag("drop_last", drop_last)
        self._latest: Any = None
        self._expected: int | None = None
        self._open: tuple[int, int, Iterator[Any]] | None = None

    def batches(self, epoch: int, start: int = 0) -> Iterator[Any]:
        # A run that stopped and goes on in this process keeps its iterator.
        if self._open is None or self._open[:2] != (epoch, start):
            self._open = epoch, start, self._from(epoch, start)
        count, batches = start, self._open[2]
        for count, batch in enumerate(batches, start + 1):
            self._open = epoch, count, batches
            yield batch
        self._open = None
        if not count and self._even:
            raise ValueError(
                f"the data set gave no batch in epoch {epoch}; is it empty, or used up?"
            )

    def mark(self) -> int:
        return _checksum(self._latest) if self._expected is None else self._expected

    def resume(self, mark: Any) -> None:
        self._expected, self._open = mark, None

    def check_resumable(self, checkpoint: str) -> None:
        if self.once:
            raise ValueError(
                f"the data set is an iterator ({type(self.dataset).__name__}), which cannot be "
                f"replayed to resume from {checkpoint}; {_REMEDY}"
            )

    def _from(self, epoch: int, start: int) -> Iterator[Any]:
        items, skipped = self._own_items(epoch), 0
        for _ in islice(items, start * (self.batch_size or 1)):
            skipped += 1
        expected, self._expected = self._expected, None
        if start and (not skipped or expected not in (None, self.mark())):
            self._expected = expected
            raise ValueError(
                f"the data set cannot be replayed to resume: after {start} batch(es) of epoch "
                f"{epoch}, it is not at the item where the saved run was; {_REMEDY}"
            )
        return self.collated(items, self._drop_last)

    def _own_items(self, epoch: int) -> Iterator[Any]:
        source = self.dataset if hasattr(self.dataset, "__iter__") else self.dataset()
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        items, (place, shares) = iter(source), self._share
        while len(dealt := list(islice(items, shares))) > (shares - 1 if self._even else place):
            self._latest = dealt[-1]  # the same on every rank
            yield dealt[place]


def _checksum(item: Any, start: int = 0) -> int:
    """Of the numbers and the text in an item. Other objects have nothing stable to go by."""
    if isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            start = _checksum(part, start)
        return start
    array = item.float().asnumpy() if isinstance(item, Tensor) else np.asarray(item)
    return start if array.dtype.hasobject else zlib.crc32(array.tobytes(), start)
