"""Whether a Cell computes in float32 on purpose, as rotary embeddings and RMS norms do.

MindSpore's casts cannot tell that from code which is float32 by default. So this reads the Cell's
code for the name of the type.
"""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from .._mindspore.cell_code import reads


def asks_for_float32(cell: nn.Cell) -> bool:
    """Whether `construct`, or a function that it calls, names float32 or calls `.float()`."""
    return any(
        name in ("float32", ".float32", ".float") or value is ms.float32
        for name, value in reads(cell)
    )


def reads_fine_constants(cell: nn.Cell, bits: int) -> bool:
    """Whether its code reads a constant that a mantissa of `bits` bits would round."""
    constants = (tensor for tensor in _float32_tensors(cell) if not _is_weight(tensor))
    return any(_rounds(constant, bits) for constant in constants)


def has_weights(cell: nn.Cell) -> bool:
    """Whether it holds what its inputs may meet in a matrix product, which needs one type."""
    matrices = map(_is_matrix, _float32_tensors(cell))
    return any(matrices) or any(map(_is_weight, cell.get_parameters()))


def _float32_tensors(cell: nn.Cell) -> list[Tensor]:
    tensors = (value for _, value in reads(cell) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor.dtype == ms.float32]


def _is_weight(tensor: Tensor) -> bool:
    """A frozen matrix is still a weight. A frozen vector may be a rotary layer's frequencies."""
    return isinstance(tensor, Parameter) and (tensor.requires_grad or _is_matrix(tensor))


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def _rounds(constant: Tensor, bits: int) -> bool:
    if constant.has_init:  # it has no values yet
        return True
    values = constant.asnumpy()
    values = values[np.abs(values) <= np.finfo(np.float16).max]  # a mask's -1e9 need not be exact
    return bool((values.view(np.uint32) % (1 << 23 - bits)).any())
