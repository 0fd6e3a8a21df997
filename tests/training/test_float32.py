"""Under `amp`, what a model computes in float32 on purpose stays so."""

import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn, ops

from ms_optim import SwapConfig, SwapManager, TrainStep
from ms_optim.training.precision import asks_for_float32
from tests.support import normal

POSITIONS = np.arange(4096, dtype=np.int32)
FREQUENCIES = (1e4 ** -(np.arange(8) / 8)).astype(np.float32)
COSINES = np.cos(np.outer(POSITIONS, FREQUENCIES.astype(np.float64)))
X = normal((4096, 8))
HELPERS = sys.modules[__name__]


class Rotary(nn.Cell):
    def __init__(self):
        super().__init__()
        self.frequencies = Tensor(FREQUENCIES)

    def construct(self, positions):
        return ops.cos(ops.outer(positions.astype(ms.float32), self.frequencies.astype(ms.float32)))


def outer_product(positions, frequencies):
    return ops.matmul(positions.float()[:, None], frequencies[None])


class RotaryOfProducts(nn.Cell):
    """As Transformers has it: a frozen Parameter, a matrix product, and the type of its input."""

    def __init__(self):
        super().__init__()
        self.frequencies = Parameter(FREQUENCIES, "frequencies", requires_grad=False)

    def construct(self, x, positions):
        return ops.cos(self.angles(positions)).astype(x.dtype)

    def angles(self, positions):
        return outer_product(positions, self.frequencies)


class Inline(nn.Cell):
    """It has layers too, and multiplies their outputs with one another without a cast."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", Tensor(FREQUENCIES))
        self.layers = nn.CellList([nn.Dense(8, 8, Tensor(np.eye(8, dtype=np.float32)), "zeros")])
        self.angle_type = ms.float32

    def construct(self, x, positions):
        cosines = ops.cos(ops.outer(positions.astype(self.angle_type), self.frequencies))
        value = self.layers[0](x)
        return cosines, value, ops.matmul(value[:8], cosines[:8])


class RmsNorm(nn.Cell):
    def construct(self, x):
        rows = x.astype(ms.float32)
        return (rows * ops.rsqrt(ops.square(rows).mean(-1, True))).astype(x.dtype)


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.rotary, self.products, self.inline = Rotary(), RotaryOfProducts(), Inline()
        self.norm, self.weight = RmsNorm(), Parameter(normal((8, 8)), "weight")

    def construct(self, x, positions):
        rounded = self.products(x, positions)
        inline, value, mixed = self.inline(x, positions)
        product = ops.MatMul()(ops.matmul(rounded[:8], mixed), self.weight)
        outputs = self.rotary(positions), rounded, inline, value, self.norm(x * 1000), product
        return (product.mean(), *outputs)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_angles_and_squares_keep_their_precision_and_the_rest_is_half(mode):
    ms.set_context(mode=mode)
    network = Network()
    step = TrainStep(network, nn.SGD(network.trainable_params()), amp="float16", loss_scale=1)
    _, *outputs = step.run(X, POSITIONS)
    exact, rounded, inline, value, normed, product = (output.asnumpy() for output in outputs)
    # Float32 holds an angle of 1,295 to 6e-5, and float16 a cosine to 2.4e-4.
    np.testing.assert_allclose(exact, COSINES, atol=1e-4, rtol=0)
    np.testing.assert_allclose([rounded, inline], [COSINES] * 2, atol=3.5e-4, rtol=0)
    np.testing.assert_allclose(normed, X / np.sqrt(np.square(X).mean(-1))[:, None], atol=5e-3)
    np.testing.assert_array_equal(value, X.astype(np.float16))
    assert (product.dtype, step.skipped_steps) == (np.float16, 0)
    assert network.rotary.mixed_precision_type is None


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.frequencies, self.layer = Tensor(FREQUENCIES), nn.Dense(8, 8, "zeros", "ones")

    def construct(self, x, positions):
        return self.layer(x) * ops.cos(ops.outer(positions.float(), self.frequencies))


class Stack(nn.Cell):
    """Its product needs one type, so the outputs of the Cells in its containers must be cast."""

    def __init__(self):
        super().__init__()
        self.blocks, self.last = (
            nn.CellList([Block(), Block()]),
            nn.SequentialCell(nn.LayerNorm([8])),
        )
        self.weight = Parameter(np.eye(8, dtype=np.float32), "weight")

    def construct(self, x, positions):
        for block in self.blocks:
            x = block(x, positions)
        normed = ops.MatMul()(self.last(x), self.weight)
        return normed[:, 0].mean(), ops.MatMul()(x, self.weight)


@pytest.mark.filterwarnings("ignore:.*tmpfs")
def test_cells_in_containers_return_their_callers_type_also_when_swapped(library):
    network = Stack()
    step = TrainStep(network, nn.SGD(network.trainable_params(), 0.0), amp="float16", loss_scale=1)
    SwapManager(step, network.blocks, SwapConfig(warmup_step=1, stable_step=2), automatic=True)
    for _ in range(3):
        _, cosines = step.run(X, POSITIONS)
        np.testing.assert_allclose(cosines.asnumpy(), COSINES, atol=3.5e-4, rtol=0)
    assert "construct" not in vars(network.blocks[0])


class Masked(nn.Cell):
    def __init__(self):
        super().__init__()
        self.mask, self.weight = Tensor([0, -1e9], ms.float32), Parameter(normal((2, 2)), "weight")

    def construct(self, x):
        scores = ops.MatMul()(x, self.weight) + self.mask
        return ops.softmax(scores.astype(ms.float32)).astype(scores.dtype) @ x


def test_a_mask_does_not_take_attention_out_of_half_precision():
    network = Masked()
    step = TrainStep(network, nn.SGD(network.trainable_params()), amp="float16")
    assert step.forward(normal((2, 2))).dtype == ms.float16


def test_only_the_code_that_runs_in_a_call_counts():
    class Plain(nn.Cell):
        def __init__(self):
            super().__init__()
            self.table = Tensor([0.1], ms.float32)

        def construct(self, x):
            return x * self.table + float("inf")

    assert not any(map(asks_for_float32, [Plain(), nn.Dense(2, 2), Network()]))


def test_code_counts_also_through_super_and_through_a_module():
    class Scaled(Rotary):
        def construct(self, positions):
            return 2 * super().construct(positions)

    class Overriding(Rotary):
        def construct(self, positions):
            return positions

    class Importing(Rotary):
        def construct(self, positions):
            return HELPERS.outer_product(positions, self.frequencies)

    found = [asks_for_float32(kind()) for kind in (Scaled, Overriding, Importing)]
    assert found == [True, False, True]


class Projection(nn.Cell):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = matrix

    def construct(self, x):
        scores = ops.MatMul()(x, self.matrix)
        return ops.softmax(scores.astype(ms.float32)).astype(scores.dtype)


class Frozen(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(normal((8, 8)), "weight")
        self.base = Projection(Parameter(normal((8, 8)), "matrix", requires_grad=False))
        self.fixed, self.inline = Projection(Tensor(normal((8, 8)))), Inline()
        for weight in self.inline.trainable_params():
            weight.requires_grad = False

    def construct(self, x, positions):
        return self.base(x), self.fixed(x), self.inline(x, positions)[0]


def test_frozen_weights_and_constant_matrices_meet_half_inputs_in_one_type():
    network = Frozen()
    step = TrainStep(network, nn.SGD(network.trainable_params()), amp="float16")
    *shares, cosines = (output.asnumpy() for output in step.forward(X, POSITIONS))
    powers = np.exp(X @ normal((8, 8)))
    np.testing.assert_allclose(shares, [powers / powers.sum(1, keepdims=True)] * 2, atol=1e-2)
    np.testing.assert_allclose(cosines, COSINES, atol=3.5e-4, rtol=0)
