import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

from ms_optim import orthogonalize
from ms_optim.accuracy import oracle, reference
from tests.support import array, error, normal, with_spectrum


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 13), (33, 33), (131, 37), (40, 257)])
def test_it_matches_the_svd_at_every_scale(backend, shape):
    x = normal(shape)
    for scale in (1e-30, 1e-12, 1, 1e12, 1e30):
        result = orthogonalize(Tensor(x * np.float32(scale)), backend=backend)
        assert error(array(result), oracle.orthogonalize(x)) < 1e-4, scale


@pytest.mark.parametrize("name", [*reference.COEFFICIENT_SETS, [(1.5, -0.5, 0.0)] * 7])
def test_each_set_matches_the_svd_on_steep_spectra(backend, name):
    for values in (np.arange(1, 49) ** -1.0, np.geomspace(1, 1e-3, 48)):
        x = with_spectrum(48, 160, values)
        result = orthogonalize(Tensor(x), name, backend=backend)
        assert error(array(result), oracle.orthogonalize(x, name)) < 2e-4


def test_rank_one_and_zero_stay_so(backend):
    x = with_spectrum(48, 160, [1.0])
    assert error(array(orthogonalize(Tensor(x), backend=backend)), oracle.orthogonalize(x)) < 1e-3
    assert not array(orthogonalize(Tensor(0 * x), backend=backend)).any()


def test_experts_of_very_different_scale_are_normalised_alone(backend):
    x = normal((4, 12, 30))
    scaled = x * np.array([1e-25, 1, 1e25, 0], np.float32)[:, None, None]
    result = array(orthogonalize(Tensor(scaled), steps=3, backend=backend))
    assert error(result[:3], oracle.orthogonalize(x[:3], steps=3)) < 1e-4
    assert not result[3].any()


def test_bfloat16_rounds_but_does_not_depend_on_the_scale(backend):
    x = normal((64, 200))
    for scale in (1e-30, 1, 1e30):
        result = orthogonalize(Tensor(x * np.float32(scale)), precision="bfloat16", backend=backend)
        assert 1e-4 < error(array(result), oracle.orthogonalize(x)) < 5e-2


@pytest.mark.parametrize("shape", [(6, 10), (10, 4)])
def test_mindformers_precision_has_the_bits_of_its_numpy_model(backend, shape):
    x = normal(shape)
    result = orthogonalize(Tensor(x), precision="mindformers", backend=backend)
    np.testing.assert_array_equal(
        array(result), reference.orthogonalize(x, precision="mindformers")
    )


def test_a_half_precision_kernel_keeps_its_shape_and_type_inside_a_graph(backend):
    x = (300 * normal((6, 2, 3, 3))).astype(np.float16)

    @ms.jit
    def compiled(value):
        return orthogonalize(value, backend=backend)

    result = compiled(Tensor(x))
    assert (result.shape, result.dtype) == (x.shape, ms.float16)
    assert error(array(result).reshape(6, -1), oracle.orthogonalize(x.reshape(6, -1))) < 1e-3


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (normal((2, 2)), {}, "must be a Tensor"),
        (Tensor(normal(3)), {}, "two or more dimensions"),
        (Tensor([[1, 2]]), {}, "float32, float16 or bfloat16"),
        (Tensor(normal((2, 2))), {"steps": 0}, "ns_steps"),
        (Tensor(normal((2, 2))), {"precision": "fp8"}, "precision 'fp8'"),
        (Tensor(normal((2, 2))), {"backend": "cuda"}, "backend 'cuda'"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        orthogonalize(x, **options)
