"""State for each matrix, against the same mathematics in NumPy."""

from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from ms_optim import MatrixRule, ModelLayout, Muon, MuonRule, Optimizer, Slot, TrainStep
from tests.parallel.test_simulated import WEIGHTS
from tests.simulation.networks import compile_network, errors, layout, pieces_of
from tests.support import array, error, gradients, parameters, tensors
from tests.training.nets import Mlp, assert_same_bits, batch, snapshot


class Whitened(MatrixRule):
    hyperparameters = ("beta",)
    slots = (
        Slot("left", per="matrix", shape=lambda rows, columns: (rows, rows), init="identity"),
        "m",
        Slot("squares", per="matrix", init=2.0, signed=False),
        Slot("columns", per="matrix", shape=lambda rows, columns: (1, columns)),
    )
    beta = 0.9

    def direction(self, g, state, step):
        return state[0] + g, (self.beta * state[0] + g,)

    def transform_with_state(self, x, state, step):
        left = self.beta * state[0] + ops.BatchMatMul(transpose_b=True)(x, x) / 50
        squares, columns = state[1] + x * x, state[2] + x.sum(1, keepdims=True)
        x = ops.bmm(left, x) / ops.sqrt(squares) + columns / step
        return x, (left, squares, columns)

    def scale(self, rows, columns):
        return 1 / (rows + columns)


class Expected:
    def __init__(self, weight, split=None, beta=0.9):
        self.weight, self.beta, self.m, self.steps = weight.astype(np.float64), beta, 0, 0
        pieces = pieces_of(split, np.arange(weight.size).reshape(weight.shape))
        self.places = [x for piece in pieces for x in piece.reshape(-1, *piece.shape[-2:])]
        self.state = [[np.eye(len(x)), 2.0, 0.0] for x in self.places]

    def step(self, g):
        direction, self.m = (self.m + g).ravel(), self.beta * self.m + g
        self.steps += 1
        for places, state in zip(self.places, self.state):
            x = direction[places]
            state[:] = self.beta * state[0] + x @ x.T / 50, state[1] + x * x, state[2] + x.sum(0)
            update = state[0] @ x / np.sqrt(state[1]) + state[2] / self.steps
            self.weight.reshape(-1)[places] -= 0.1 * update / sum(x.shape)
        return self.weight


MATRICES = [WEIGHTS[n] for n in (0, 1, 2, 3, 6)]


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_each_piece_has_its_own_state_and_each_group_its_own_beta(mode):
    ms.set_context(mode=mode)
    splits = {w.name: w.split for w in MATRICES} | {"twin": WEIGHTS[0].split, "other": None}
    shapes = {w.name: w.shape for w in MATRICES} | {"twin": (48, 8), "other": (4, 8)}
    network, params = nn.Cell(), parameters(shapes)
    for param in params:
        setattr(network, param.name, param)
    model = ModelLayout(network, fused={name: split for name, split in splits.items() if split})
    groups = [{"params": params[:-1]}, {"params": params[-1:], "beta": 0.5}]
    optimizer = Optimizer(groups, Whitened(), 0.1, model=model)
    starts = list(map(array, params))
    rules = [Expected(array(p), splits[p.name], 0.5 if p.name == "other" else 0.9) for p in params]
    for step in range(3):
        optimizer(tensors(given := gradients(params, step)))
        expected = [rule.step(gradient) for rule, gradient in zip(rules, given)]
        optimizer.param_groups[1]["beta"] = rules[-1].beta = 0.25
    for param, weight, start in zip(params, expected, starts):
        assert error(array(param), weight, start) < 1e-5, param.name


def whitened(network, weights, tp, op):
    model = layout(network, weights, tp, op)
    return Optimizer(network.trainable_params(), Whitened(), 0.1, model=model)


def test_on_a_cluster_only_the_owner_has_a_matrix_of_state():
    programs = compile_network(MATRICES, whitened, world=4, tp=2)
    found = errors(programs, MATRICES, lambda weight, start: Expected(start, weight.split))
    assert max(found.values()) < 1e-4
    for name, holders in ("left.qkv", 1), ("squares.router", 1), ("left.experts", 2):
        assert sum(name in program.parameters for program in programs) == holders


def test_a_resume_has_the_same_bits_and_a_fresh_start_the_first_state(tmp_path):
    def build():
        network = Mlp(norm=False)
        groups = [
            {"params": [network.first.weight], "rule": Whitened()},
            {"params": network.trainable_params()[1:], "use_muon": False},
        ]
        return TrainStep(network, Muon(groups, 0.01))

    first, second = build(), build()
    fresh = snapshot(first.optimizer)
    for index in range(4):
        first(*batch(index))
        if index == 1:
            first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    for index in 2, 3:
        second(*batch(index))
    assert_same_bits(snapshot(second.optimizer), snapshot(first.optimizer))
    second.load_checkpoint(tmp_path, load_optimizer_states=False)
    state = snapshot(second.optimizer)
    np.testing.assert_array_equal(state["left.first.weight"].reshape(10, 10), np.eye(10))
    np.testing.assert_array_equal(state["squares.first.weight"], fresh["squares.first.weight"])


class Stateless(MuonRule):
    slots = ("muon_m", Slot("left", per="matrix"))


class Forgetful(Whitened):
    def transform_with_state(self, x, state, step):
        return x, (state[0], state[1], state[1])


def one_update(rule):
    Optimizer(params := parameters({"w": (4, 6)}), rule)(tensors(gradients(params, 0)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (partial(Slot, "s", per="row"), "unknown per 'row'"),
        (partial(Slot, "s", init="identity"), "'identity' with per='matrix'"),
        (partial(Slot, "s", shape=(2, 2)), "shape must be a function"),
        (partial(one_update, Stateless()), "only a MatrixRule's own transform_with_state"),
        (partial(one_update, Forgetful()), r"w: the rule Forgetful returns state of shape"),
    ],
)
def test_a_mistake_in_a_rule_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
