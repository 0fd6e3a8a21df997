"""Batches of many lengths: one compile for all, and each weighted by its tokens."""

import json
import warnings

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn

from ms_optim import JsonLoggerHook, Muon, OptimizerHook, Trainer, TrainStep
from tests.support import array
from tests.training.language import Bigram, sentences, whole_batch
from tests.training.nets import Linear, grads

TOKENS, MASK = (Tensor(shape=[None, None], dtype=dtype) for dtype in (ms.int32, ms.float32))


def descent(net=None, **options):
    net = net or Bigram()
    return TrainStep(net, nn.SGD(net.trainable_params(), 1.0), **options)


def compiles(step):
    return [len(cell.compile_cache) for cell in step.compiled]


def test_ten_lengths_compile_once_and_train_as_they_would_apart():
    net, twin = Bigram(), Bigram()
    step = TrainStep(net, Muon(net.trainable_params()))
    step.set_inputs(TOKENS, mask=MASK)
    batches = [sentences(length, length, 1) for length in range(1, 11)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for tokens, mask in batches:
            step(tokens=tokens, mask=mask)
            step.forward(tokens, mask)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    eager = TrainStep(twin, Muon(twin.trainable_params()))
    for batch in batches:
        eager(*batch)
    assert compiles(step) == [1]
    for ours, theirs in zip(net.trainable_params(), twin.trainable_params()):
        np.testing.assert_allclose(array(ours), array(theirs), atol=1e-5)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (
            lambda n: sentences(n),
            r"tokens was int32 \[1, 3\] and is now int32 \[1, 4\].*set_inputs",
        ),
        (lambda n: (*sentences(2), n / 2), "scale was 1.5 and is now 2.0; pass it as a Tensor"),
    ],
)
def test_a_step_that_keeps_compiling_is_told_why_once(vary, message):
    step = descent()
    with pytest.warns(UserWarning, match=f"compiled 4 times: {message}") as caught:
        [step.forward(*vary(number)) for number in range(1, 6)]
    assert sum("compiled" in str(each.message) for each in caught) == 1


def test_inputs_that_do_not_fit_their_declaration_are_named():
    step = descent()
    with pytest.raises(TypeError, match=r"Bigram.construct.*'labels'"):
        step.set_inputs(labels=TOKENS)
    with pytest.raises(TypeError, match="tokens must be a Tensor such as"):
        step.set_inputs([None, None])
    step.set_inputs(TOKENS, Tensor(shape=[2, None], dtype=ms.float32))
    tokens, mask = sentences(3)
    with pytest.raises(ValueError, match=r"tokens is int64 \[1, 3\], but.* int32 \[None, None\]"):
        step(tokens.astype(np.int64), mask)
    with pytest.raises(ValueError, match=r"mask is float32 \[1, 3\], but.* \[2, None\]"):
        step(tokens, mask)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_weighted_accumulation_gives_the_whole_batchs_gradient(mode, tmp_path):
    ms.set_context(mode=mode)
    step = descent(accumulation_steps=3, weight_key="tokens", loss_scale="dynamic")
    step.set_inputs(TOKENS, MASK)
    batches = [sentences(9, 7, seed=1), sentences(0, 0), sentences(1, seed=2)]
    before = array(step.network.table)
    loss, gradient = whole_batch(before, batches)
    step(*batches[0])
    step.save_checkpoint(tmp_path)
    step(*batches[2])
    step.load_checkpoint(tmp_path)
    step(*batches[1])

    with pytest.raises(ValueError, match="'tokens', which weight_key names, is -2;"):
        step(batches[0][0][:1, :2], -np.ones((1, 2), np.float32))
    step(*batches[2])
    np.testing.assert_allclose(before - array(step.network.table), gradient, atol=1e-6)
    assert (step.mean_loss, step.skipped_steps) == (pytest.approx(loss), 0)

    before = array(step.network.table)
    for _ in range(6):
        step(*sentences(0))
    np.testing.assert_array_equal(array(step.network.table), before)
    assert (step.skipped_steps, step.loss_scale) == (2, 2**16)
    assert "was 0 in every micro-batch" in step.monitor.why_skipped()
    with pytest.raises(ValueError, match="weight_key is now None"):
        descent(accumulation_steps=3).load_checkpoint(tmp_path)


def test_a_weight_that_is_missing_or_no_number_is_named():
    class PerRow(Bigram):
        def construct(self, tokens, mask):
            return self.table.sum(), mask.sum(1)

    with pytest.raises(ValueError, match=r"no output 'count'.*\['loss', 'tokens'\]"):
        descent(weight_key="count")(*sentences(2))
    with pytest.raises(ValueError, match="returns the loss alone"):
        descent(Linear(), weight_key="tokens")(*grads(1, 1))
    with pytest.raises(ValueError, match=r"must be one number.*\(2,\)"):
        descent(PerRow(), weight_key=1)(*sentences(2, 2))


@pytest.mark.parametrize("weight_key", ["tokens", None])
def test_the_trainer_logs_the_updates_mean_loss(weight_key, tmp_path):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    net, batches = Bigram(), [sentences(9, seed=1), sentences(1, seed=2)]
    parts = [batches] if weight_key else [[batch] for batch in batches]
    expected = np.mean([whole_batch(array(net.table), part)[0] for part in parts])
    hooks = [OptimizerHook(2, weight_key=weight_key), JsonLoggerHook(2)]
    optimizer = nn.SGD(net.trainable_params())
    Trainer(net, optimizer, batches, max_epochs=1, work_dir=tmp_path, hooks=hooks).fit()
    assert json.loads((tmp_path / "log.jsonl").read_text())["loss"] == pytest.approx(expected)
