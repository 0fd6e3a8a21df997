"""Small networks and data, the same in every process."""

import numpy as np
from mindspore import Parameter, Tensor, nn, ops


class Linear(nn.Cell):
    """The loss is Σ w·x + Σ b·y, so the gradients are the inputs themselves."""

    def __init__(self, dtype=np.float32):
        super().__init__()
        self.w = Parameter(np.ones((2, 3), dtype), "w")
        self.b = Parameter(np.ones(2, dtype), "b")

    def construct(self, x, y):
        return (self.w * x).sum() + (self.b * y).sum()


class Mlp(nn.Cell):
    def __init__(self, seed=0, width=10, norm=True):
        super().__init__()
        rng = np.random.default_rng(seed)

        def dense(rows, columns):
            weight = rng.normal(0, 0.3, (rows, columns)).astype(np.float32)
            return nn.Dense(columns, rows, Tensor(weight), Tensor(weight[:, 0].copy()))

        self.first = dense(width, 4)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.second = dense(2, width)
        self.mse = nn.MSELoss()

    def construct(self, x, y):
        return self.mse(self.second(ops.tanh(self.norm(self.first(x)))), y)


def batch(index, poisoned=False):
    rng = np.random.default_rng(index)
    x, y = (rng.normal(size=(8, size)).astype(np.float32) for size in (4, 2))
    if poisoned:
        x[0, 0] = np.inf
    return x, y


def grads(w, b):
    """The batch that gives `Linear` these gradients."""
    return np.full((2, 3), w, np.float32), np.full(2, b, np.float32)


def snapshot(*cells):
    return {p.name: p.asnumpy().copy() for cell in cells for p in cell.get_parameters()}


def assert_same_bits(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert actual[name].tobytes() == expected[name].tobytes(), name
