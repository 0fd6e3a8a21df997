"""Graph code for long tuples. A loop that grows one takes quadratic time to compile."""

from typing import Any

from mindspore import ops

each = ops.Map()


def pick(values: tuple[Any, ...], indices: tuple[int, ...]) -> tuple[Any, ...]:
    """The values at `indices`."""
    if _is_everything(indices, len(values)):
        return values
    return each(ops.partial(_item, values), indices) if indices else ()


def _item(values: tuple[Any, ...], index: int) -> Any:
    return values[index]


@ops.constexpr(reuse_result=False)
def _is_everything(indices: tuple[int, ...], count: int) -> bool:
    return indices == tuple(range(count))
