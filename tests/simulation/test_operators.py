"""The NumPy operators against MindSpore's own CPU kernels."""

from functools import partial

import mindspore as ms
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mindspore import Tensor, mint, nn, ops

from ms_optim.simulation import Cluster, Job, compile_ranks
from ms_optim.simulation.program import TensorType
from tests.support import normal


class Assorted(nn.Cell):
    def construct(self, x, y):
        positive, batch = ops.abs(x) + 0.5, x.reshape(2, 2, 6)
        return (
            x - y,
            x / y,
            -x,
            positive**y,
            ops.rsqrt(positive),
            ops.log(positive),
            ops.expm1(x),
            ops.sign(x),
            ops.floor(x),
            ops.cos(x),
            ops.tanh(x),
            ops.sigmoid(x),
            ops.relu(x),
            ops.maximum(x, y),
            ops.minimum(x, y),
            ops.clamp(x, -0.5, 0.3),
            ops.lerp(x, y, 0.25),
            ops.select(ops.logical_or(x >= y, x < -1), x, ops.zeros_like(x)),
            ops.Addcmul()(x, y, positive, Tensor([0.5], ms.float32)),
            *(
                x.sum(),
                x.mean(1, True),
                ops.amax(x, 0),
                ops.amin(x, 1),
                ops.norm(x),
                ops.softmax(x),
            ),
            x[1:, ::2],
            x[2],
            x[..., None, :4],
            ops.narrow(x, 1, 2, 3),
            ops.tile(x, (2, 1)),
            ops.concat((x, y), 1),
            ops.stack((x, y), 1),
            ops.unstack(x, 1)[4],
            ops.split(x, (1, 5), 1)[1],
            ops.chunk(x, 3, 1)[2],
            ops.transpose(batch, (2, 0, 1)),
            ops.gather(x, Tensor([5, 0, 0], ms.int32), 1),
            ops.broadcast_to(x[:1], (3, 6)),
            ops.MatMul(transpose_b=True)(x, y),
            ops.BatchMatMul(transpose_a=True)(batch, batch),
            (x * 3).astype(ms.int32),
        )


def job(inputs):
    return Job(Assorted(), [Tensor(x) for x in inputs])


def test_operators_agree_with_mindspores_kernels():
    inputs = normal((4, 6), 1), normal((4, 6), 2)
    (simulated,) = Cluster(compile_ranks(partial(job, inputs), 1)).call([inputs])
    real = Assorted()(*map(Tensor, inputs))
    for index, (actual, expected) in enumerate(zip(simulated, real, strict=True)):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.asnumpy().dtype), index
        np.testing.assert_allclose(actual, expected.asnumpy(), 1e-5, 1e-6, err_msg=str(index))


class Baddbmm(nn.Cell):
    def construct(self, x, a, b):
        return mint.baddbmm(*(own.astype(ms.bfloat16) for own in (x, a, b)))


def baddbmm(inputs):
    return Job(Baddbmm(), [Tensor(x) for x in inputs])


def test_baddbmm_rounds_its_product_before_the_sum():
    """17 · 17 is 289, which bfloat16 rounds to 288. Rounded once, the result would be 1."""
    inputs = [np.full((1, 1, 1), value, np.float32) for value in (-288, 17, 17)]
    (result,) = Cluster(compile_ranks(partial(baddbmm, inputs), 1)).call([inputs])
    assert result.item() == 0


@given(st.lists(st.floats(width=32), min_size=1))
def test_bfloat16_rounds_as_mindspore_does(values):
    x = np.array([*values, 1 + 2**-8, 1 + 3 * 2**-8], np.float32)  # the last two are ties
    expected = Tensor(x).astype(ms.bfloat16).astype(ms.float32).asnumpy()
    np.testing.assert_array_equal(TensorType(x.shape, "bfloat16").store(x), expected)
