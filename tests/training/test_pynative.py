"""In PyNative the update is compiled once, around a forward pass that stays in Python."""

import gc

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, ParameterTuple, Tensor, mint, nn

from ms_optim import AdamW, Lion, Muon, Optimizer, Rule, TrainStep
from ms_optim.optimizers.lion import LionRule
from ms_optim.schedules import MultiStepLR
from tests.support import array, error, gradients, normal, parameters, tensors

# Two stacks, which lie among each other, and tensors that have none.
SHAPES = {f"layer{n}.weight": (2, 6) if n % 2 else (6, 2) for n in range(9)} | {"bias": (3,)}


@pytest.fixture
def compiles(monkeypatch):
    """The class of each Cell that is compiled, in PyNative."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    found, compile_ = [], nn.Cell.compile

    def counting(cell, *inputs):
        before = len(cell.compile_cache)
        compile_(cell, *inputs)
        found.extend([type(cell).__name__] * (len(cell.compile_cache) - before))

    monkeypatch.setattr(nn.Cell, "compile", counting)
    return found


class Sums(nn.Cell):
    """Its gradients are x·w. It reads a value, as only PyNative can."""

    def __init__(self):
        super().__init__()
        self.weights, self.seen = ParameterTuple(parameters(SHAPES)), []

    def construct(self, x):
        self.seen.append(len(x.asnumpy()))
        return {"loss": sum((w.T * w.T).sum() for w in self.weights) * x.mean() / 2, "n": x.size}


@pytest.mark.parametrize(("kind", "dtype"), [(Muon, ms.float32), (AdamW, ms.bfloat16)])
def test_one_compile_outlasts_new_rates_and_weights_and_matches_the_kernel(
    kind, dtype, compiles, library
):
    start = parameters(SHAPES, dtype)
    results = []
    for backend in ("graph", "native"):
        params = parameters(SHAPES, dtype)
        groups = [{"params": params[:8]}, {"params": params[8:], "lr": 0.03}]
        optimizer = kind(groups, 0.01, weight_decay=0.1, backend=backend)
        for step in range(4):
            gc.collect()  # of an earlier test's graph, which took the same inputs
            # Views, which are not contiguous and may not have been computed yet.
            optimizer([(Tensor(g.T.copy()) * 1).T for g in gradients(params, step)])
            optimizer.rates.scale(0.5)
            if step == 1:
                params[0].set_data(Tensor(normal((6, 2), 50)).astype(dtype))
                new = Parameter(Tensor(normal((2, 6), 51)).astype(dtype), params[1].name)
                ms.load_param_into_net(optimizer, {new.name: new})
        results.append([array(master) for master in optimizer.masters])
    assert len(compiles) == 1
    starts = [normal((6, 2), 50), normal((2, 6), 51), *map(array, start[2:])]
    assert abs(results[0][0] - starts[0]).max() < 0.1 > abs(results[0][1] - starts[1]).max()
    for ours, kernels, first in zip(*results, starts):
        assert error(ours, kernels, first) < 1e-3


class Noise(Rule):
    def update(self, p, g, state, lr, wd, step):
        return p * 0 + Tensor(np.random.rand(), ms.float32), ()


class Masked(AdamW):
    def __call__(self, grads):
        return super().__call__([g * 0 for g in grads])


@pytest.mark.parametrize("in_step", [False, True])
def test_a_rule_that_draws_in_python_draws_at_each_update(compiles, in_step):
    network, seen = Sums(), set()
    optimizer = Optimizer(network.trainable_params(), Noise())
    step = TrainStep(network, optimizer)
    for _ in range(2):
        step(Tensor([1.0])) if in_step else optimizer(tensors(gradients(network.weights, 0)))
        seen.add(array(network.weights[0]).flat[0])
    assert (len(seen), compiles) == (2, [])


def test_a_step_goes_through_an_optimizers_own_call(compiles):
    network = Sums()
    before = array(network.weights[0])
    TrainStep(network, Masked(network.trainable_params(), 1.0))(Tensor([1.0]))
    np.testing.assert_array_equal(array(network.weights[0]), before)


def test_a_compiled_update_goes_on_from_a_loaded_checkpoint(compiles, tmp_path):
    network = Sums()
    step = TrainStep(network, Lion(network.trainable_params(), 0.5))
    step(Tensor([1.0]))
    step.save_checkpoint(tmp_path)
    runs = []
    for _ in range(2):
        step(Tensor([-0.01]))
        runs.append(
            [array(param) for param in (*network.weights, *step.optimizer.get_parameters())]
        )
        step.load_checkpoint(tmp_path)
    np.testing.assert_equal(*runs)
    assert compiles.count("Apply") == 1


def test_a_subclass_of_a_stackable_rule_sees_one_parameter_at_a_time(compiles):
    class Normalized(LionRule):
        def update(self, p, g, state, lr, wd, step):
            return p - lr * g / (g * g).sum().sqrt(), state

    params = parameters({f"w{n}": (3,) for n in range(4)})
    grads, before = gradients(params, 0), [array(p) for p in params]
    Lion([{"params": params, "rule": Normalized()}], 1.0)(tensors(grads))
    for param, g, first in zip(params, grads, before):
        np.testing.assert_allclose(first - array(param), g / np.linalg.norm(g), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"accumulation_steps": 2, "weight_key": "n"}])
def test_a_step_compiles_all_but_the_network_once(options, compiles):
    net = Sums()
    optimizer = nn.SGD(net.trainable_params(), 1.0)
    schedule = MultiStepLR(1.0, [1], 0.5)
    step = TrainStep(net, optimizer, clip_norm=1.0, loss_scale=8, schedule=schedule, **options)
    expected, sizes = [array(w) for w in net.weights], []
    for rate in (1.0, 0.5, 0.5):
        for _ in range(step.accumulation_steps):
            sizes.append(len(sizes) + 1)
            step(np.full(sizes[-1], 3, np.float32))
        norm = np.sqrt(sum((w * w).sum() for w in expected))
        assert step.grad_norm == pytest.approx(3 * norm, rel=1e-5)
        expected = [w - rate * w / norm for w in expected]
        net.weights[0].set_data(Tensor(2 * expected[0]))
        expected[0] = 2 * expected[0]
    for _ in range(step.accumulation_steps):
        step(np.full(1, np.inf, np.float32))
    assert step.skipped_steps == 1
    for weight, values in zip(net.weights, expected):
        np.testing.assert_allclose(array(weight), values, rtol=1e-5)
    assert net.seen[: len(sizes)] == sizes
    assert sorted(compiles) == ["Alone", "Apply"]


@pytest.mark.parametrize("weight_key", [None, "n"])
def test_gradients_and_weights_may_be_views(weight_key, compiles):
    class Joined(nn.Cell):
        """Its gradients are x turned over, and its first and last rows."""

        def __init__(self):
            super().__init__()
            self.turned, self.top, self.bottom = parameters({"a": (3, 4), "b": (1, 3), "c": (3, 3)})

        def construct(self, x):
            both = mint.transpose(self.turned, 0, 1) + mint.cat((self.top, self.bottom))
            return {"loss": (both * x).sum(), "n": 2}

    net = Joined()
    step = TrainStep(net, nn.SGD(net.trainable_params(), 1.0), weight_key=weight_key)
    for seed in range(3):
        net.bottom.set_data(mint.transpose(Tensor(normal((3, 3), seed)), 0, 1))
        x, before = normal((4, 3), seed), [array(weight) for weight in net.trainable_params()]
        step(x)
        for weight, start, grad in zip(net.trainable_params(), before, (x.T, x[:1], x[1:])):
            np.testing.assert_allclose(start - array(weight), grad, atol=1e-6)


def test_a_schedule_in_plain_python_is_asked_at_every_step(compiles):
    class ByHand(nn.learning_rate_schedule.LearningRateSchedule):
        rate = 0.0

        def construct(self, step):
            return Tensor(self.rate, ms.float32)

    net, schedule = Sums(), ByHand()
    step = TrainStep(net, Lion(net, schedule, betas=(0.0, 0.0), backend="graph"))
    for schedule.rate in (0.25, 0.125):
        before = array(net.weights[0])
        step(np.ones(1, np.float32))
        moved = before - array(net.weights[0])
        np.testing.assert_allclose(moved, schedule.rate * np.sign(before), atol=1e-6)
    assert len(compiles) == 1
