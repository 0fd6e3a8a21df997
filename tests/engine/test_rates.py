"""Rates are judged by how far weights move: at a gradient of 1, Adam and SGD move by the rate."""

import json
import logging

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from ms_optim import (
    AdamW,
    LossScale,
    MultiStepLR,
    OneCycle,
    Trainer,
    TrainStep,
    WarmupDecayLR,
    WarmupLR,
    build_trainer,
)
from ms_optim.checkpoint import legacy
from tests.training.nets import Linear, grads

ONES = grads(1, 1)
either_order = pytest.mark.parametrize("order", [1, -1])
either_kind = pytest.mark.parametrize("kind", [AdamW, nn.SGD])


@pytest.fixture
def eager(monkeypatch):
    """For what is decided in Python, where a compile would only take time."""
    ms.set_context(mode=ms.PYNATIVE_MODE)
    monkeypatch.setenv("MS_JIT", "0")


def grouped(kind, w, b, order=1, **options):
    net = Linear()
    return net, kind([{"params": [net.w], **w}, {"params": [net.b], **b}][::order], **options)


def position(net):
    return np.array([net.w.asnumpy()[0, 0], net.b.asnumpy()[0]], np.float64)


def moves(net, update):
    before = position(net)
    update()
    return pytest.approx(tuple(before - position(net)), rel=1e-4, abs=2e-7)


def step_moves(step):
    return moves(step.network, lambda: step(*ONES))


@either_kind
@either_order
@pytest.mark.parametrize("other", [{"lr": 3e-4}, {}])
def test_a_separate_schedule_keeps_each_groups_rate(kind, order, other, eager, tmp_path):
    def built():
        return grouped(kind, {"lr": 0.02}, other, order, learning_rate=0.02 if other else 3e-4)

    step = TrainStep(*built(), schedule=MultiStepLR(0.02, [1]))
    assert (step_moves(step), step_moves(step)) == ((0.02, 3e-4), (0.002, 3e-5))
    options = {"max_epochs": 1, "work_dir": tmp_path}
    trainer = Trainer(*built(), [ONES], lr_scheduler=MultiStepLR(0.02, [5]), **options)
    assert moves(trainer.model, trainer.fit) == (0.02, 3e-4)

    net, optimizer = built()
    config = {"train": {"lr_scheduler": {"type": "MultiStepLR", "milestones": [5]}}}
    options.update(model=net, train_dataset=[ONES], optimizers=(optimizer, None), cfg_file=config)
    trainer = build_trainer("trainer", {**options, "work_dir": tmp_path / "built"})
    assert moves(net, trainer.fit) == (0.02, 3e-4)


@either_kind
@pytest.mark.parametrize(
    ("other", "default", "rates"), [({"lr": 3e-4}, 0.5, (0.03, 4.5e-4)), ({}, 3e-4, (2, 0.03))]
)
def test_a_schedule_that_could_stand_for_either_rate_says_what_they_become(
    kind, other, default, rates, eager
):
    net, optimizer = grouped(kind, {"lr": 0.02}, other, learning_rate=default)
    message = rf"unclear.* 0.02 \(.* 0.0003 \(.*peak at {rates[0]} \(.* {rates[1]} \(.*to choose"
    with pytest.warns(UserWarning, match=message):
        step = TrainStep(net, optimizer, schedule=MultiStepLR(0.03, [5]))
    assert step_moves(step) == rates


def test_a_users_own_schedule_is_known_by_its_first_rate(eager):
    class Halving(nn.learning_rate_schedule.LearningRateSchedule):
        def construct(self, step):
            return 0.02 * 0.5 ** step.astype(ms.float32)

    step = TrainStep(*grouped(AdamW, {"lr": 0.02}, {}, learning_rate=3e-4), schedule=Halving())
    assert (step_moves(step), step_moves(step)) == ((0.02, 3e-4), (0.01, 1.5e-4))


def test_lr_scale_follows_the_optimizers_schedule_and_a_groups_own_rate_does_not(eager):
    schedule = MultiStepLR(0.1, [1])
    net, optimizer = grouped(AdamW, {"lr_scale": 0.5}, {"lr": 0.03}, learning_rate=schedule)
    step = TrainStep(net, optimizer)
    assert (step_moves(step), step_moves(step)) == ((0.05, 0.03), (0.005, 0.03))
    rows = optimizer.summary().splitlines()
    assert "MultiStepLR x 0.5" in rows[-2]
    assert "0.03" in rows[-1].split()


def test_a_small_constant_beside_a_schedule_keeps_its_digits(eager):
    net, optimizer = grouped(AdamW, {}, {"lr": 1e-8}, learning_rate=MultiStepLR(0.1, [1]))
    net.b.set_data(Tensor([0, 0], ms.float32))
    TrainStep(net, optimizer)(*ONES)
    np.testing.assert_allclose(net.b.asnumpy(), -1e-8, rtol=1e-4)


def test_one_groups_cycle_leaves_the_others_betas_alone(backend):
    cycle = OneCycle(0.1, 0.2, cycle_min_mom=0.5)
    _, optimizer = grouped(AdamW, {"lr": cycle}, {}, backend=backend)
    optimizer(tuple(map(Tensor, ONES)))
    moments = [float(m.asnumpy().flat[0]) for m in (*optimizer.exp_avg, *optimizer.exp_avg_sq)]
    assert moments == pytest.approx([0.5, 0.1, 0.01, 0.001], rel=1e-4)


def test_the_fused_adamw_reports_the_rate_that_it_used(eager):
    net = Linear()
    step = TrainStep(net, AdamW(net.trainable_params(), [0.3, 0.2, 0.1], use_fused=True))
    for rate in (0.3, 0.2, 0.1):
        assert step_moves(step) == (rate, rate)
        assert step.learning_rate == pytest.approx(rate)
    assert step.optimizer.get_lr_parameter([net.w])[0].shape == (3,)


def test_a_schedule_is_evaluated_once_an_update(eager):
    class Counting(MultiStepLR):
        def construct(self, step):
            calls.append(int(step))
            return super().construct(step)

    calls = []
    step = TrainStep(*grouped(AdamW, {"lr_scale": 2}, {}, learning_rate=Counting(0.1, [])))
    for gradient in (1, np.nan, 1):
        step(*grads(gradient, 1))
        assert step.rates.used == pytest.approx({"group0": 0.2, "group1": 0.1})
    assert calls == [0, 1, 1]


@pytest.mark.parametrize(
    ("kind", "own", "separate"),
    [(AdamW, False, False), (AdamW, True, False), (nn.SGD, False, False), (nn.SGD, False, True)],
)
def test_a_rate_is_read_and_set_between_steps_without_a_compile(kind, own, separate, caplog):
    schedule = MultiStepLR(0.1, [2], 0.5)
    first = {"lr_scale": 2.0} if kind is AdamW else {"lr": 0.2}
    net, optimizer = grouped(kind, first, {}, learning_rate=schedule if own else 0.1)
    step = TrainStep(net, optimizer, schedule=schedule if separate else None, log_every=3)
    w, b = step.rates
    assert dict(step.rates) == pytest.approx({w: 0.2, b: 0.1})
    assert step_moves(step) == (0.2, 0.1)
    step.rates[b] = 0.03
    assert step_moves(step) == (0.2, 0.03)
    step.rates.scale(0.1, minimum=0.008)
    expected = (0.01, 0.008) if own or separate else (0.02, 0.008)
    with caplog.at_level(logging.INFO, "ms_optim"):
        assert step_moves(step) == expected
    assert f"lr/{w}={expected[0]} lr/{b}=0.008 " in caplog.messages[0]
    assert [len(cell.compile_cache) for cell in step.compiled] == [1]


def test_the_trainer_logs_each_groups_rate(eager, tmp_path):
    net, optimizer = grouped(AdamW, {"name": "body"}, {"name": "head", "lr_scale": 0.1})
    Trainer(net, optimizer, [ONES], max_epochs=1, work_dir=tmp_path).fit()
    record = json.loads((tmp_path / "log.jsonl").read_text())
    assert (record["lr/body"], record["lr/head"]) == pytest.approx((1e-3, 1e-4))


def test_what_would_change_no_rate_is_refused(eager):
    net, optimizer = grouped(AdamW, {"name": "body"}, {}, learning_rate=WarmupDecayLR(2000))
    for name in ("lr", "learning_rate"):
        with pytest.raises(AttributeError, match=r"use optimizer.rates\['body'\]"):
            setattr(optimizer, name, 1e-3)
    with pytest.raises(KeyError, match="'body', 'group1'"):
        optimizer.rates["head"] = 0.1
    with pytest.raises(ValueError, match="is now 0"):
        optimizer.rates["body"] = 0.1
    with pytest.raises(ValueError, match="at least 0"):
        optimizer.rates["body"] = -1
    step = TrainStep(net, nn.SGD(net.trainable_params(), MultiStepLR(0.1, [])))
    with pytest.raises(ValueError, match="give the schedule to the TrainStep"):
        step.rates.scale(0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: grouped(AdamW, {}, {}, learning_rate=1e39), "learning_rate must be within"),
        (lambda: grouped(AdamW, {"lr": 10**400}, {}), "lr must be finite"),
        (lambda: grouped(AdamW, {"lr_scale": -1}, {}), "group 0: lr_scale"),
        (lambda: grouped(AdamW, {"name": "x"}, {"name": "x"}), "already named 'x'"),
        (lambda: LossScale(window=4294967297), "window must be at most"),
    ],
)
def test_a_bad_setting_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_two_optimizers_in_one_graph_keep_their_own_rates():
    class Both(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.second = AdamW([net.w], 0.1), AdamW([net.b], [0.2])

        def construct(self, x, y):
            return self.first((x,)), self.second((y,))

    net = Linear()
    both = Both()
    both.second.rates.scale(2)
    assert moves(net, lambda: both(*map(Tensor, ONES))) == (0.1, 0.4)


def saved(step, folder):
    step(*ONES)
    step.save_checkpoint(folder)
    return step


def loaded(folder, net, optimizer, **options):
    step = TrainStep(net, optimizer, **options)
    step.load_checkpoint(folder)
    return step


@either_kind
def test_resuming_with_the_groups_in_another_order_keeps_each_parameters_rate(
    kind, eager, tmp_path
):
    saved(TrainStep(*grouped(kind, {"lr": 0.02}, {"lr": 3e-4})), tmp_path)
    step = loaded(tmp_path, *grouped(kind, {"lr": 0.02}, {"lr": 3e-4}, -1))
    assert step.learning_rate == pytest.approx(3e-4)
    assert step_moves(step) == (0.02, 3e-4)


@either_kind
def test_a_changed_setting_wins_and_what_the_run_changed_is_restored(kind, eager, tmp_path):
    step = TrainStep(*grouped(kind, {}, {}, learning_rate=1e-2))
    saved(step, tmp_path / "plain")
    step.optimizer.learning_rate.set_data(Tensor(5e-3, ms.float32))
    saved(step, tmp_path / "lowered")
    for folder, built, expected in [
        ("plain", 1e-4, 1e-4),
        ("lowered", 1e-4, 1e-4),
        ("lowered", 1e-2, 5e-3),
    ]:
        resumed = loaded(tmp_path / folder, *grouped(kind, {}, {}, learning_rate=built))
        assert step_moves(resumed) == (expected, expected)
    step.load_checkpoint(tmp_path / "plain")
    assert step_moves(step) == (1e-2, 1e-2)


@either_kind
def test_a_finished_schedule_does_not_outlast_its_step(kind, eager, tmp_path):
    net, optimizer = grouped(kind, {}, {}, learning_rate=1e-3)
    step = TrainStep(net, optimizer, schedule=WarmupDecayLR(3, 0, 1e-3, 2))
    for _ in range(4):
        step(*ONES)
    assert saved(step, tmp_path).learning_rate == 0
    assert step_moves(loaded(tmp_path, *grouped(kind, {}, {}, learning_rate=1e-3))) == (1e-3, 1e-3)
    assert step_moves(TrainStep(net, optimizer)) == (1e-3, 1e-3)


def test_groups_that_were_changed_apart_and_are_now_one_say_so(eager, tmp_path):
    step = TrainStep(*grouped(AdamW, {}, {}))
    step.rates.scale(0.5, "group0")
    saved(step, tmp_path)
    net = Linear()
    with pytest.warns(UserWarning, match="in different ways.*goes on at 0.001"):
        loaded(tmp_path, net, AdamW(net.trainable_params()))


@pytest.mark.parametrize(
    ("built", "set_since", "saved", "position", "expected"),
    [
        (1e-4, None, {"learning_rate": 0.02}, 0, 0.02),
        (0.1, None, {"learning_rate": 0.02}, 0, 0.02),
        (0.1, 0.005, {"learning_rate": 0.02}, 0, 0.005),
        (0.1, None, {"learning_rate": 0.02}, 7, 0.1),  # a schedule that has been taken away
        (0.1, None, {"learning_rate": 0.02, "learning_rate_group_0": 0.3}, 0, 0.1),
    ],
)
def test_format_1_gives_its_rate_unless_the_user_is_known_to_have_changed_theirs(
    built, set_since, saved, position, expected
):
    optimizer = AdamW(Linear().trainable_params(), built)
    if set_since:
        optimizer.rates["default"] = set_since
    with pytest.warns(UserWarning, match=f"old format.*goes on at {expected} "):
        legacy.go_on_at(optimizer.rates, saved, position)
    assert optimizer.rates["default"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "saved", "position", "expected", "loud"),
    [
        # The saved run's schedule stood for 0.01, and had not left 0.
        (lambda: WarmupLR(0, 0.02, 2), (0, 0), 1, (0.04, 0.02), False),
        # It stood for 0.01 with that peak, and has been given the other group's since.
        (lambda: MultiStepLR(0.02, []), (0.02, 0.01), 3, (0.02, 0.01), False),
        (lambda: WarmupLR(0, 0.02, 2), (0.02, 0.01), 0, (0.02, 0.01), False),  # it had none
        (lambda: MultiStepLR(0.02, []), (0.036, 0.018), 3, (0.04, 0.02), True),
        (lambda: MultiStepLR(0.01, []), (0.04, 0.02), 3, (0.02, 0.01), True),
    ],
)
def test_format_1_tells_which_rate_a_separate_schedule_stood_for(
    schedule, saved, position, expected, loud, eager, recwarn
):
    built = grouped(AdamW, {"lr": 0.02}, {}, learning_rate=0.01)
    step = TrainStep(*built, schedule=schedule(), schedule_by="epoch")
    names = "learning_rate_group_0", "learning_rate"
    legacy.go_on_at(step.rates, dict(zip(names, np.float32(saved).tolist())), position)
    step.set_epoch(5)
    assert step_moves(step) == expected
    assert any("old format" in str(warning.message) for warning in recwarn) == loud


@either_order
def test_a_restored_rate_leaves_a_group_that_now_shares_its_source_alone(order, eager, tmp_path):
    step = TrainStep(*grouped(AdamW, {"name": "w", "lr": 0.02}, {}, learning_rate=0.02))
    step.rates["w"] = 0.005
    step.save_checkpoint(tmp_path)
    step = TrainStep(*grouped(AdamW, {}, {}, order, learning_rate=0.02))
    step.load_checkpoint(tmp_path)
    assert step_moves(step) == (0.005, 0.02)
