"""The keys and calls of MindFormers 2.x. None of this needs MindFormers."""

import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from ms_optim import ModelLayout
from ms_optim.accuracy import oracle, reference
from ms_optim.integrations.mindformers import AdamW, Muon, load_state
from tests.support import array, error, normal, parameters, tensors

JORDAN, LAST = [3.4445, "-4.775", 2.0315], [2, -1.5, 0.5]


def first_update(gradient, **keys):
    """What the iteration gave, from one step without momentum or decay."""
    (w,) = params = parameters({"w": gradient.shape})
    start = array(w)
    keys = {"learning_rate": 1, "weight_decay": 0, "momentum": 0, "precision": "float32", **keys}
    Muon(params, **keys)(tensors([gradient]))
    return (start - array(w)) / (0.2 * max(gradient.shape) ** 0.5)


@pytest.mark.parametrize(
    ("keys", "name", "steps"),
    [
        ({"ns_coefficients": JORDAN}, "jordan", 5),
        ({"ns_coefficients": JORDAN, "ns_steps": 2}, "jordan", 2),
        ({"ns_coefficients": [[JORDAN, 8], [LAST, 2]], "ns_steps": 5}, "deepseek_v4", 10),
        ({"ns_coefficients": [JORDAN] * 3}, "jordan", 3),
    ],
)
def test_coefficients_come_in_every_form(keys, name, steps):
    gradient = normal((6, 10), 1)
    assert error(first_update(gradient, **keys), oracle.orthogonalize(gradient, name, steps)) < 1e-4


@pytest.mark.parametrize("norm", [0.01, 3.0])
def test_eps_is_the_least_norm_that_a_matrix_is_divided_by(norm):
    gradient = normal((6, 10), 1)
    gradient *= norm / np.linalg.norm(gradient)
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    expected = left * oracle.landing(values / max(norm, 0.5)) @ right
    assert error(first_update(gradient, eps="5e-1"), expected) < 1e-4


def network():
    return nn.SequentialCell(nn.Dense(4, 6, has_bias=False), nn.Dense(6, 4), nn.Dense(4, 4))


def test_adamw_include_replaces_the_models_routing():
    net = network()
    model = ModelLayout(net, adamw=["2.weight"])
    optimizer = Muon(net.trainable_params(), model=model, adamw_include="0.*")
    muon = [name for name, rule in optimizer.rule_names.items() if rule == "Muon"]
    assert muon == ["1.weight", "2.weight"]


class Halving(ModelLayout):
    def apply_qk_clip_scaling(self, params, names, layers, threshold, split, merge):
        return [(0, params[0] * 0.5)]


@pytest.mark.parametrize(("enabled", "factor"), [(True, 0.5), ("false", 1)])
def test_qk_clip_enabled(enabled, factor):
    net = network()
    params = net.trainable_params()
    start = array(params[0])
    optimizer = Muon(params, 0.0, model=Halving(net), qk_clip_enabled=enabled)
    optimizer(tensors([normal(param.shape) for param in params]))
    np.testing.assert_array_equal(array(params[0]), start * factor)


def test_keys_that_only_tune_speed_pass_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Muon(parameters({"w": (4, 6)}), comm_strategy="allgather", ns_batch_memory_gb=1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ns_coefficients": [[JORDAN, 8], [LAST]]}, "a segment reads"),
        ({"ns_coefficients": [[JORDAN, 10**9]]}, "a count"),
        ({"ns_coefficients": [1, 2]}, "ns_coefficients"),
        ({"adamw_include": [3]}, "list of patterns"),
        ({"adamw_include": ["w"]}, "needs a model"),
        ({"per_head": True}, "per_head needs"),
        ({"eps": -1}, "eps"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Muon(parameters({"w": (4, 6)}), **keys)


@pytest.mark.parametrize("kind", [Muon, AdamW])
def test_after_a_load_only_the_masters_that_it_brought_are_kept(kind):
    params = parameters({"a": (4, 6), "b": (4, 6)}, ms.bfloat16)
    optimizer = kind(params, 0.01)
    optimizer(tuple(Tensor(normal((4, 6), 7)).astype(ms.bfloat16) for _ in params))
    assert not np.array_equal(array(optimizer.masters[1]), array(params[1]))
    loaded = array(params[0]) * np.float32(1.0001)
    optimizer.save_main_params_snapshot()
    optimizer.load_state_dict({"master.a": Tensor(loaded)}, strict=False)
    optimizer.reload_main_params_from_model()
    np.testing.assert_array_equal(array(optimizer.masters[0]), loaded)
    np.testing.assert_array_equal(array(optimizer.masters[1]), array(params[1]))
    optimizer.reload_main_params_from_model()  # without a snapshot, as after no_load_optim
    np.testing.assert_array_equal(array(optimizer.masters[0]), array(params[0]))


def test_load_state_takes_version_2s_masters_and_rounds_to_the_states_type():
    optimizer = Muon(parameters({"w": (4, 6)}, ms.bfloat16))
    master, momentum = normal((4, 6), 1), normal((4, 6), 2)
    state = {"main_param.w": master, "muon_m.w": momentum, "global_step": np.array([3], np.int32)}
    load_state(optimizer, {name: Tensor(value) for name, value in state.items()})
    np.testing.assert_array_equal(array(optimizer.masters[0]), master)
    np.testing.assert_array_equal(array(optimizer.muon_m[0]), reference.round_to_bfloat16(momentum))
