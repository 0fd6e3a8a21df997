"""Small helpers that many tests share."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def parameters(shapes, dtype=ms.float32):
    """Parameters from a dict of names and shapes, the same at each call."""
    return [
        Parameter(Tensor(normal(shape, seed)).astype(dtype), name)
        for seed, (name, shape) in enumerate(shapes.items())
    ]


def gradients(params, step):
    return [normal(param.shape, [step, index, 1]) for index, param in enumerate(params)]


def tensors(arrays):
    return tuple(Tensor(np.array(array)) for array in arrays)


def array(tensor):
    """A float32 copy; `asnumpy()` alone shares memory with the Parameter."""
    if tensor.dtype != ms.float32:
        tensor = tensor.astype(ms.float32)
    return tensor.asnumpy().copy()


def error(actual, expected, start=0):
    """The distance from `expected`, relative to how far that is from `start`."""
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)


def with_spectrum(rows, columns, values, seed=0):
    left, right = (np.linalg.qr(normal((n, len(values)), [seed, n]))[0] for n in (rows, columns))
    return ((left * values) @ right.T).astype(np.float32)
