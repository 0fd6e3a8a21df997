"""What hooks and data depend on, across a crash."""

import json
import random
import warnings
import zlib
from functools import partial
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn

from ms_optim import (
    BestCheckpointHook,
    CheckpointHook,
    EarlyStopHook,
    Hook,
    ReduceLROnPlateau,
    Trainer,
)


class Echo(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w = Parameter(np.ones(1, np.float32), "w")

    def construct(self, x):
        return {"loss": (self.w * x).mean(), "x": x}


class Crash(Exception):
    pass


class Seen(Hook):
    """Keeps what the model was given, and crashes before an iteration."""

    def __init__(self, crash=None):
        self.items, self.crash = [], crash

    def before_train_iter(self, trainer):
        if trainer.iter == self.crash:
            raise Crash

    def after_train_iter(self, trainer):
        self.items += trainer.train_outputs["x"].asnumpy().reshape(-1).tolist()


def numbers(count):
    return list(np.arange(count, dtype=np.float32).reshape(-1, 1))


def echoing(work_dir, data, *hooks, **options):
    model, options = Echo(), {"max_epochs": 2, "batch_size": 2, **options}
    optimizer = nn.SGD(model.trainable_params())
    return Trainer(model, optimizer, data, work_dir=work_dir, hooks=hooks, **options)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One step for all runs, so that it is compiled once."""
    return echoing(tmp_path_factory.mktemp("shared"), numbers(2)).step


@pytest.fixture
def run(shared, tmp_path, monkeypatch):
    """Runs a seeded script that saves at each iteration, and returns the items that it saw."""
    monkeypatch.setattr("ms_optim.trainer.loop.TrainStep", lambda *_, **__: shared)

    def script(name, data, *hooks, crash=None, **options):
        random.seed(0)
        np.random.seed(0)
        seen = Seen(crash)
        if not any(isinstance(hook, CheckpointHook) for hook in hooks):
            hooks = *hooks, CheckpointHook(by_epoch=False)
        trainer = echoing(tmp_path / name, data(), seen, *hooks, **options)
        trainer.model = shared.network
        if crash is None:
            trainer.fit(resume=True)
        else:
            with pytest.raises(Crash):
                trainer.fit(resume=True)
        return seen.items

    return script


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.full(1, self.draw(), np.float32)


@pytest.mark.parametrize("module", [np.random, random])
def test_a_data_set_goes_on_with_the_next_draws(run, module):
    module.seed(0)
    draws = [np.float32(module.random()) for _ in range(9)][1:]  # the first is a check of the items
    arguments = "run", lambda: Drawing(module.random)
    assert run(*arguments, max_epochs=1, crash=2) == draws[:4]
    assert run(*arguments, max_epochs=1) == draws[4:]


def with_torch(make):
    def draws():
        torch = pytest.importorskip("torch")
        generator = make(torch)
        return lambda: float(torch.rand(1, generator=generator))

    return draws


def from_mindspore():
    """The operators that draw from this generator have no CPU kernels, so it is moved by hand."""
    ms.manual_seed(0)
    return lambda: ms.default_generator.manual_seed(ms.initial_seed() + 1).initial_seed()


def from_the_top_of_the_script():
    global SCRIPTS_OWN
    SCRIPTS_OWN = np.random.default_rng(0)
    return lambda: SCRIPTS_OWN.random()


def in_a_list_of_transforms(generator):
    def draws():
        transforms = [SimpleNamespace(generator=generator())]
        return lambda: transforms[0].generator.random()

    return draws


GENERATORS = {
    "default_rng": in_a_list_of_transforms(lambda: np.random.default_rng(0)),
    "Philox": in_a_list_of_transforms(lambda: np.random.Generator(np.random.Philox(0))),
    "RandomState": in_a_list_of_transforms(lambda: np.random.RandomState(0)),
    "Random": in_a_list_of_transforms(lambda: random.Random(0)),
    "partial": lambda: partial(np.random.Generator.random, np.random.default_rng(0)),
    "default": lambda: lambda rng=np.random.default_rng(0): rng.random(),  # noqa: B008
    "top level": from_the_top_of_the_script,
    "MindSpore's": from_mindspore,
    "PyTorch's": with_torch(lambda torch: torch.manual_seed(0) and None),
    "torch.Generator": with_torch(lambda torch: torch.Generator().manual_seed(0)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seeded", GENERATORS.values(), ids=GENERATORS)
def test_a_data_set_goes_on_with_the_next_draws_of_any_generator(run, seeded):
    draw = seeded()
    draws = [np.float32(draw()) for _ in range(17)][1:]
    found = [run("run", lambda: Drawing(seeded()), crash=stop) for stop in (2, 4, None)]
    assert found == [draws[:4], draws[4:8], draws[8:]]


@pytest.mark.parametrize("stage", ["__init__", "before_run", "before_train_epoch"])
def test_a_hooks_own_generator_goes_on_whenever_the_hook_makes_it(run, stage):
    def make(self, trainer=None):
        self.trainer, self.generator = trainer, np.random.default_rng(0)

    draws = []
    after = {"after_train_iter": lambda self, _: draws.append(self.generator.random())}
    kind = type("Noisy", (Hook,), {stage: make, **after})
    for stop in 2, None:
        run("run", lambda: numbers(8), kind(), crash=stop, max_epochs=1)
    assert draws == np.random.default_rng(0).random(4).tolist()


@pytest.mark.parametrize(
    "kind", [list, lambda x: ms.dataset.NumpySlicesDataset({"x": x}, shuffle=False)]
)
def test_data_that_comes_in_another_order_after_a_resume_is_reported(run, kind):
    run("run", lambda: kind(numbers(8)), crash=2)
    with pytest.warns(UserWarning, match="does not begin with the item that it did in the saved"):
        run("run", lambda: kind(numbers(8)[::-1]))


def test_items_that_only_a_collate_fn_can_read_still_resume(run):
    class Opaque:
        def __array__(self, *_, **__):
            raise TypeError("not an array")

    data = lambda: [(x, Opaque()) for x in numbers(8)]  # noqa: E731
    options = {"max_epochs": 1, "collate_fn": lambda items: np.stack([x for x, _ in items])}
    assert run("run", data, crash=2, **options) + run("run", data, **options) == list(range(8))


def test_a_loop_of_ones_own_goes_on_in_mid_epoch(run, tmp_path):
    run("run", lambda: numbers(8), crash=3)
    trainer = echoing(tmp_path / "run", numbers(8))
    trainer.load_checkpoint()
    trainer.invoke_hook("before_train_epoch")
    (batch,) = trainer.train_dataloader.in_step(trainer.epoch, trainer.inner_iter)
    assert batch.tolist() == [[6], [7]]


class Counting(Hook):
    count = 0

    def after_train_iter(self, trainer):
        self.count += 1

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


def test_a_hook_whose_state_changes_after_the_save_is_reported(run):
    late = Counting()
    late.priority = 80
    with pytest.warns(UserWarning, match=r"Counting\.after_train_iter runs after the save.* 70"):
        run("late", lambda: numbers(2), late)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run("by_epoch", lambda: numbers(2), late, CheckpointHook())
        run("early", lambda: numbers(2), Counting())


def test_a_hook_under_a_new_name_is_reported_but_not_one_that_is_added_or_removed(run):
    renamed = type("Renamed", (Counting,), {})
    run("run", lambda: numbers(2), Counting())
    with pytest.warns(UserWarning, match="Renamed.1 starts afresh, and the saved state of Counti"):
        run("run", lambda: numbers(2), renamed())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run("run", lambda: numbers(2), Counting(), renamed())
        run("run", lambda: numbers(2))


def shuffling_itself():
    return lambda: (np.float32([x + random.random()]) for x in np.random.permutation(8))


def augmenting_pipeline():
    rows = lambda: ((x + np.float32(np.random.random()),) for x in numbers(8))  # noqa: E731
    return ms.dataset.GeneratorDataset(rows, ["x"])


def indexed_pipeline():
    return ms.dataset.GeneratorDataset(Drawing(np.random.random), ["x"], shuffle=True)


def pipeline_with_a_generator_of_its_own():
    rows = ms.dataset.GeneratorDataset(Drawing(GENERATORS["default_rng"]()), ["x"], shuffle=False)
    for _ in range(6):
        rows = rows.project(["x"])
    return rows


def stream_with_a_generator_of_its_own():
    generator = np.random.default_rng(0)
    return lambda: iter(generator.permutation(numbers(8)))


def sharded_pipeline():
    return ms.dataset.NumpySlicesDataset({"x": numbers(16)}, num_shards=2, shard_id=0, shuffle=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "data",
    [
        shuffling_itself,
        augmenting_pipeline,
        indexed_pipeline,
        sharded_pipeline,
        pipeline_with_a_generator_of_its_own,
        stream_with_a_generator_of_its_own,
    ],
)
def test_random_data_that_is_read_up_to_its_place_goes_on_as_it_would_have(run, data):
    whole = run("whole", data, max_epochs=3)
    assert whole[:8] != whole[8:16]
    assert [x for stop in (6, 7, None) for x in run("run", data, max_epochs=3, crash=stop)] == whole


def test_hooks_that_draw_go_on_as_they_would_have(run):
    class Reshuffle(Hook):
        def before_run(self, trainer):
            random.random()

        def before_train_epoch(self, trainer):
            trainer.train_dataloader.dataset[:] = np.random.permutation(numbers(8))

        def after_train_iter(self, trainer):
            draws.append((random.random(), np.random.random()))

    draws, arguments = [], (lambda: numbers(8), Reshuffle())
    whole = run("whole", *arguments)
    assert run("run", *arguments, crash=6) + run("run", *arguments) == whole
    assert draws[:8] == draws[8:]


def test_the_start_of_an_epoch_does_not_count_twice(run):
    class Sums(Hook):
        def __init__(self):
            self.sums = []

        def before_train_epoch(self, trainer):
            self.sums.append(0)

        def after_train_iter(self, trainer):
            self.sums[-1] += trainer.train_outputs["x"].asnumpy().sum().item()

        def state_dict(self):
            return self.sums

        def load_state_dict(self, state):
            self.sums = state

    run("run", lambda: numbers(8), Sums(), crash=6)
    run("run", lambda: numbers(8), resumed := Sums())
    assert resumed.sums == [28, 28]


def test_a_rate_that_a_repeated_start_of_an_epoch_changes_is_reported(tmp_path):
    class Halve(Hook):
        def before_train_epoch(self, trainer):
            trainer.step.rates.scale(0.5)

    trainer = echoing(tmp_path, numbers(4), Halve())
    for stage in "before_train_epoch", "before_train_iter", "after_train_iter":
        trainer.invoke_hook(stage)
    with pytest.warns(UserWarning, match="changed a rate in before_train_epoch, which runs again"):
        trainer.invoke_hook("before_train_epoch")


@pytest.mark.parametrize("change", [{"seed": 1}, {"shuffle": False}])
def test_an_epoch_ends_in_its_saved_order_and_the_next_takes_the_new_one(run, change):
    data, changed = lambda: numbers(12), {"shuffle": True, **change}
    old, new = run("old", data, shuffle=True), run("new", data, **changed)
    found = run("run", data, shuffle=True, crash=3) + run("run", data, **changed)
    assert old[:12] + new[12:] == found != old


def test_an_epoch_that_cannot_be_finished_is_refused_but_one_that_is_over_loads(run):
    run("run", lambda: numbers(12), batch_size=4, crash=2)
    for count, size in (11, 4), (12, 5):  # three batches too
        with pytest.raises(ValueError, match=f"12 items, taken 4 .* now {count}, taken {size} "):
            run("run", lambda count=count: numbers(count), batch_size=size)

    class AtTheEnd(Hook):
        def after_train_epoch(self, trainer):
            ends.append(trainer.epoch)

    ends = []
    assert run("run", lambda: numbers(12), batch_size=4, crash=3) == [8, 9, 10, 11]
    assert run("run", lambda: numbers(7), AtTheEnd()) == list(range(7))
    assert ends == [0, 1]


@pytest.mark.parametrize("data", [lambda: numbers(8), lambda: lambda: iter(numbers(8))])
def test_the_state_that_earlier_releases_saved_resumes(run, tmp_path, data):
    mark = zlib.crc32(np.float32(3).tobytes())
    hooks = {"EarlyStopHook.1": [0.5, 1], "CheckpointHook.1": []}
    state = {"next": [0, 2, 2], "metrics": {}, "hooks": hooks, "mark": mark}
    trainer = echoing(tmp_path / "run", data(), stop := EarlyStopHook())
    state["batches"] = trainer.train_dataloader.length
    trainer.step.save_checkpoint(trainer.checkpoint_dir, client_state={"trainer": state})
    trainer.load_checkpoint()
    assert (stop.best, stop.since_best) == (0.5, 1)
    if state["batches"]:
        with pytest.warns(UserWarning, match="does not record the order of the epoch"):
            echoing(tmp_path / "run", data(), shuffle=True).load_checkpoint()
    assert run("run", data, max_epochs=1) == [4, 5, 6, 7]


def test_a_resume_that_loses_what_a_hook_froze_says_so(tmp_path):
    class Freeze(Hook):
        def __init__(self, *epochs):
            self.epochs = epochs

        def before_train_epoch(self, trainer):
            if trainer.epoch in self.epochs:
                trainer.model.w.requires_grad = False

    def first_iteration(hook):
        trainer = echoing(tmp_path, numbers(2), hook)
        trainer.load_checkpoint()
        for stage in "before_train_epoch", "before_train_iter", "after_train_iter":
            trainer.invoke_hook(stage)

    saved = echoing(tmp_path, numbers(2), Freeze(0))
    for stage in "before_train_epoch", "after_train_epoch":
        saved.invoke_hook(stage)
    with pytest.warns(UserWarning, match="the saved run had frozen w, but this one has not"):
        first_iteration(Freeze(0))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        first_iteration(Freeze(0, 1))


class Scores(Hook):
    def __init__(self, *scores):
        self.scores = scores

    def after_val_epoch(self, trainer):
        trainer.metrics["loss"] = self.scores[trainer.epoch]


@pytest.mark.parametrize("interval", [2, 9])
def test_only_a_better_checkpoint_replaces_the_best_after_a_crash(run, tmp_path, interval):
    def best_after(*scores, crash=None):
        hooks = Scores(*scores), CheckpointHook(interval), BestCheckpointHook()
        options = {"max_epochs": len(scores), "eval_dataset": numbers(2), "crash": crash}
        run("run", lambda: numbers(2), *hooks, **options)
        manifest = json.loads((tmp_path / "run/best/best/manifest.json").read_text())
        return manifest["client_state"]["trainer"]["metrics"]["loss"]

    assert best_after(9, 8, 1, 7, crash=3) == 1
    assert best_after(9, 8, 3, 2) == 1
    assert best_after(9, 8, 3, 2, 0.5) == 0.5


def test_two_metrics_that_would_replace_each_others_best_checkpoint_are_reported(tmp_path):
    hooks = BestCheckpointHook(), BestCheckpointHook("accuracy", "max")
    trainer = echoing(tmp_path, numbers(2), *hooks, eval_dataset=numbers(2))
    with pytest.warns(UserWarning, match="by 'loss' and by 'accuracy' both go to work_dir/best"):
        trainer.invoke_hook("before_run")


@pytest.mark.parametrize("kind", [BestCheckpointHook, EarlyStopHook, ReduceLROnPlateau])
def test_the_best_value_of_one_metric_is_not_taken_for_anothers(kind):
    saved, same, other = kind(), kind(), kind(metric="error")
    saved.best = 0.25
    for hook in (same, other):
        hook.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert (same.best, other.best) == (0.25, None)
