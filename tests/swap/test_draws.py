"""Random numbers in recomputed blocks. No operator here has a seed.

Each block's loss is linear in its weight W, whatever it draws. So Σ W·∇W equals that loss only if
the backward pass sees the numbers that the forward pass drew.
"""

import sys
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

from ms_optim import SwapConfig, SwapManager, TrainStep
from ms_optim.swap import manager as manager_module
from tests.support import array, normal

SHAPE = 8, 16
LOOSE = ops.UniformReal()


class Function(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


class DropPath(nn.Cell):
    def __init__(self):
        super().__init__()
        self.uniform = ops.UniformReal()

    def construct(self, x):
        return x * ops.floor(self.uniform((x.shape[0], 1)) + 0.5) / 0.5


class Channels(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout2d(0.5)

    def construct(self, x):
        return self.dropout(x.reshape(8, 16, 1, 1)).reshape(SHAPE)


def dropout(x):
    return ops.dropout(x, 0.5)


def rand(x):
    return x * ops.rand(x.shape)


def randn(x):
    return x * ops.randn(x.shape)


def bernoulli(x):
    return x * ops.bernoulli(ops.ones_like(x), 0.5)


def permutation(x):
    return x * ops.randperm(16, seed=-1)


def not_random(x):
    return ops.relu(x)


def loose(x):
    return x * LOOSE(x.shape)


class Block(nn.Cell):
    def __init__(self, draw):
        super().__init__()
        self.dense = nn.Dense(16, 16, Tensor(normal((16, 16))), has_bias=False)
        self.draw = draw

    def construct(self, x):
        return self.draw(self.dense(x)) * x


class Network(nn.Cell):
    def __init__(self, draws):
        super().__init__()
        self.blocks = nn.CellList([Block(draw) for draw in draws])

    def construct(self, x):
        losses = ops.stack([block(x).sum() for block in self.blocks])
        return losses.sum(), losses


@pytest.fixture(autouse=True)
def no_global_seed(monkeypatch):
    monkeypatch.setattr(sys.modules[ms.get_seed.__module__], "_GLOBAL_SEED", None)


def build(*draws):
    functions = dropout, rand, randn, bernoulli, permutation
    network = Network(
        draws or [nn.Dropout(p=0.5), Channels(), DropPath(), *map(Function, functions)]
    )
    return TrainStep(network, nn.SGD(network.trainable_params(), 1.0))


def assert_exact_gradients(step):
    weights = step.optimizer.parameters
    for weight in weights:
        weight.set_data(Tensor(normal((16, 16))))
    _, losses = step.run(normal(SHAPE, 1))
    before = normal((16, 16))
    products = [np.sum(before * (before - array(weight))) for weight in weights]
    np.testing.assert_allclose(products, losses.asnumpy(), rtol=1e-3, atol=1e-2)
    return losses.asnumpy().copy()


def test_swapped_and_recomputed_blocks_draw_once(library, monkeypatch):
    monkeypatch.setattr(manager_module, "search", lambda blocks, *_: ("recompute",) * len(blocks))
    step = build()
    manager = SwapManager(step, step.network.blocks, SwapConfig(1, 2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*draws other numbers")
        assert_exact_gradients(step)
    manager.step()
    assert set(manager.choices) == {"recompute"}
    first, second = assert_exact_gradients(step), assert_exact_gradients(step)
    assert first[0] != second[0]


def test_a_block_that_the_user_recomputes_draws_once():
    step = build()
    for block in step.network.blocks:
        block.recompute()
    assert_exact_gradients(step)
    assert "recompute" not in ops.UniformReal().attrs


def test_pynative_cannot_keep_the_draws_of_a_users_block_and_says_so():
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = Network([nn.Dropout(p=0.0), nn.Dropout(p=0.5), nn.Dropout(p=0.5)])
    network.blocks[0].recompute()
    network.blocks[2].recompute()
    with pytest.warns(UserWarning, match="blocks.2.draw draws other numbers.*GRAPH_MODE"):
        TrainStep(network, nn.SGD(network.trainable_params()))


@pytest.mark.parametrize("function", [dropout, rand, randn, bernoulli])
def test_pynative_says_so_of_a_random_function_too(function):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    network = Network([Function(function), Function(not_random), Function(function)])
    network.blocks[1].recompute()
    network.blocks[2].recompute()
    with pytest.warns(UserWarning, match=rf"blocks.2.draw draws .* ops\.{function.__name__} "):
        TrainStep(network, nn.SGD(network.trainable_params()))


def test_an_operator_that_no_cell_holds_is_named(library):
    step = build(Function(loose))
    SwapManager(step, step.network.blocks)
    with pytest.warns(UserWarning, match=r"UniformReal draws other numbers.*recompute\(False\)"):
        step(normal(SHAPE))
