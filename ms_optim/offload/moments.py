"""Moments that live in a scratch file."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor
from mindspore.communication import GlobalComm, get_group_size, get_rank

from .budget import Offload
from .scratch import ScratchFile

_FLOAT = 4
_PAGE = 1024  # in elements; a write that starts inside a page would have to read it first


class InFile:
    """A Parameter whose values are in a file, so that checkpoints see an ordinary tensor.

    MindSpore cannot back a Parameter by a file. This one holds a single unused number, and the
    methods through which Python code reads and sets it go to the file.
    """

    file: ScratchFile
    start: int  # in elements
    _whole_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._whole_shape

    @property
    def data(self) -> Tensor:
        return Tensor.from_numpy(self.asnumpy())

    def asnumpy(self) -> np.ndarray:
        values = np.empty(self.shape, np.float32)
        self.file.read(self.start * _FLOAT, values)
        return values

    def set_data(self, data: Tensor, slice_shape: bool = False) -> Any:
        if tuple(data.shape) != self.shape:
            raise ValueError(f"offloaded state of shape {self.shape} cannot take {data.shape}")
        values = data if data.dtype == ms.float32 else data.astype(ms.float32)
        self.file.write(self.start * _FLOAT, values.asnumpy())
        return self


def place_moments(
    moments: Sequence[tuple[str, tuple[int, ...]]], offload: Offload
) -> tuple[ScratchFile | None, dict[str, Parameter]]:
    """Of these names and shapes, create in a file those that the budget covers."""
    stages = ms.get_auto_parallel_context("pipeline_stages")
    stage = get_rank() * stages // get_group_size() if GlobalComm.INITED else 0
    sizes = [math.prod(shape) for _, shape in moments]
    starts, end = {}, 0
    for index in offload.choose([size * _FLOAT for size in sizes], stage, stages):
        starts[index] = end
        end += math.ceil(sizes[index] / _PAGE) * _PAGE
    if not starts:
        return None, {}
    try:
        file = ScratchFile(offload.directory, end * _FLOAT)
    except OSError as error:
        warnings.warn(
            f"the optimizer's state stays in memory, since {end * _FLOAT / 2**30:.3g} GiB could "
            f"not be reserved: {error.strerror}",
            stacklevel=2,
        )
        return None, {}
    return file, {moments[i][0]: _in_file(*moments[i], file, start) for i, start in starts.items()}


def _in_file(name: str, shape: tuple[int, ...], file: ScratchFile, start: int) -> Parameter:
    moment = Parameter(Tensor([0.0], ms.float32), name, requires_grad=False)
    moment.__class__ = _subclass(moment.__class__)  # Parameter.__new__ ignores subclasses
    moment.file, moment.start, moment._whole_shape = file, start, shape
    return moment


@cache
def _subclass(base: type) -> type:
    return type("OffloadedParameter", (InFile, base), {})
