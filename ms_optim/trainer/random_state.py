"""The global generators of NumPy and Python, which data sets and hooks draw from."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

State = dict[str, Any]


def get() -> State:
    """Each generator's state as JSON, by its name."""
    states = {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    return dict(json.loads(json.dumps(states, default=np.ndarray.tolist)))


def put(state: State) -> None:
    """Set the generators that `state` names."""
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))


@contextmanager
def replaying(state: State) -> Iterator[None]:
    """Draws inside the block start from `state`, and leave no trace after it."""
    present = get()
    put(state)
    try:
        yield
    finally:
        put(present)
