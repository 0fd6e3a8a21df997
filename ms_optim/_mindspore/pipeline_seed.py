"""The seed of `mindspore.dataset`. Its public setter also reseeds NumPy and Python."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import lookup


@contextmanager
def pipeline_seed(seed: int) -> Iterator[None]:
    """Inside, pipelines draw their order from `seed`."""
    config = lookup(
        "mindspore.dataset.core.config:_config",
        without="a pipeline that shuffles resumes in another order",
    )
    if config is None:
        yield
        return
    before = config.get_seed()
    config.set_seed(seed)
    try:
        yield
    finally:
        config.set_seed(before)
