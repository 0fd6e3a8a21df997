"""A `weight_key` that names an input, for models that return only the loss and the logits."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, nn

from ms_optim import OptimizerHook, Trainer, TrainStep
from tests.support import array

LABELS = np.array([[0, 4, -100], [-100, 0, 2]], np.int32)


class Scaled(nn.Cell):
    """Its gradient is x."""

    def __init__(self):
        super().__init__()
        self.w = Parameter(np.ones(1, np.float32), "w")

    def construct(self, x, labels=None, attention_mask=None, items=None, masked_labels=None):
        return (self.w * x).sum(), self.w * x


def descent(weight_key):
    net = Scaled()
    return TrainStep(net, nn.SGD([net.w], 1.0), weight_key=weight_key)


@pytest.mark.parametrize(
    ("key", "value", "count"),
    [
        ("labels", LABELS, 4),
        ("labels[:, 1:]", LABELS, 3),
        ("labels", LABELS > 0, 2),
        ("attention_mask", (LABELS > 0).astype(np.int64), 2),
        ("attention_mask[:, 1:]", np.ones((2, 3), np.float32), 4),
        ("items", np.int32(7), 7),
        ("masked_labels", np.array([[2054, -100, -100, 7592]]), 2),
        ("items", 7, 7),
    ],
)
def test_what_is_counted(key, value, count):
    outputs, named = (Tensor(1.0),), {key.partition("[")[0]: value}
    assert descent(key).weight_of(outputs, [np.float32(1)], named) == count


@pytest.mark.parametrize(
    ("key", "named", "message"),
    [
        ("labels", {}, "no output 'labels'.* nor has the batch such an input"),
        ("labels", {"labels": np.ones(2, np.float32)}, "but that input is float32"),
        ("labels[:, 1:]", {"labels": LABELS[0]}, "with 1 dimension"),
    ],
)
def test_what_cannot_be_counted_is_named(key, named, message):
    ms.set_context(mode=ms.PYNATIVE_MODE)
    with pytest.raises(ValueError, match=message):
        descent(key)(np.float32(1), **named)


@pytest.mark.parametrize("mode", [ms.GRAPH_MODE, ms.PYNATIVE_MODE])
def test_training_and_validation_are_weighted_by_the_count(mode, tmp_path):
    ms.set_context(mode=mode)
    net, x = Scaled(), np.ones(1, np.float32)
    batches = [{"x": 2 * x, "labels": LABELS}, {"x": 10 * x, "labels": LABELS[:1, :2]}]
    hooks = [OptimizerHook(2, weight_key="labels[:, 1:]")]
    options = {"max_epochs": 1, "work_dir": tmp_path, "eval_dataset": batches, "hooks": hooks}
    trainer = Trainer(net, nn.SGD([net.w], 1.0), batches, **options)
    trainer.set_inputs(labels=Tensor(shape=[None, None], dtype=ms.int32))
    trainer.fit()
    mean = (3 * 2 + 1 * 10) / 4
    assert array(net.w) == pytest.approx(1 - mean)
    assert trainer.metrics["loss"] == pytest.approx((1 - mean) * mean)
