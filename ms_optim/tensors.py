"""Reading and setting tensors of any floating type."""

import mindspore as ms
from mindspore import Tensor

from .offload.moments import InFile


def widen(value: Tensor) -> Tensor:
    """Graph code: the value in float32."""
    return value if value.dtype == ms.float32 else value.astype(ms.float32)


def overwrite(target: Tensor, values: Tensor) -> None:
    """Set a tensor in place. After `set_data`, a compiled branch would keep the old memory."""
    if isinstance(target, InFile) or target.has_init:
        target.set_data(values)
    elif target.dtype == ms.bfloat16 or ms.get_context("device_target") != "CPU":
        with ms._no_grad():
            target.copy_(values)
    else:
        target.asnumpy()[...] = values.asnumpy()
