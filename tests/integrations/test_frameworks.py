from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from ms_optim import AdamW
from tests.integrations.snippets import run_snippet
from tests.msrun import run_python
from tests.support import array, normal


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mindone"), reason="needs the adapters extra")
def test_mindones_models_and_trainer_take_our_optimizers_and_its_zero_is_refused(tmp_path):
    run_python(Path(__file__).with_name("mindone_worker.py"), tmp_path)
    assert (tmp_path / "done").exists()


def test_a_wrapper_that_slices_every_tuple_of_the_optimizer_is_refused():
    optimizer = AdamW(nn.Dense(2, 2))
    optimizer.init_parameters_data()
    attributes = (getattr(optimizer, name) for name in vars(optimizer))
    first = next(each for each in attributes if isinstance(each, ms.ParameterTuple))
    with pytest.raises(ValueError, match="cannot be sliced from outside"):
        first[0]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_mindcvs_script_trains_at_its_rates_and_with_unscaled_gradients(accumulation, tmp_path):
    utils = pytest.importorskip("mindcv.utils", reason="needs the models extra")
    scaling = {"loss_scale_type": "fixed", "loss_scale": 128.0, "drop_overflow_update": False}
    options = {"ema": False, "clip_grad": False, "amp_cast_list": None, **scaling}
    options["gradient_accumulation_steps"] = accumulation
    network = nn.SequentialCell(nn.Dense(4, 8), nn.Tanh(), nn.Dense(8, 3))
    x, y, loss = normal((6, 4)), np.arange(6, dtype=np.int32) % 3, nn.CrossEntropyLoss()
    head = network[2].bias
    start = array(head)
    grad = array(ms.grad(nn.WithLossCell(network, loss), None, head)(ms.Tensor(x), ms.Tensor(y)))
    rates = [0.0] * accumulation + [0.1] * accumulation
    args = SimpleNamespace(weight_decay=0.5, **options)
    optimizer = run_snippet("mindcv", args=args, network=network, lr_scheduler=rates)["optimizer"]

    trainer = utils.create_trainer(network, loss, optimizer, {"acc"}, "O0", **options)
    folders = {"ckpt_save_dir": str(tmp_path), "summary_dir": str(tmp_path)}
    monitor = utils.StateMonitor(trainer, "net", dataset_sink_mode=False, **folders)
    data = ms.dataset.GeneratorDataset([(x, y)] * len(rates), ["x", "y"], shuffle=False)
    trainer.train(1, data, callbacks=[monitor], dataset_sink_mode=False)
    np.testing.assert_allclose(array(optimizer.moments1[-1]), (1 - 0.95**2) * grad, rtol=1e-4)
    np.testing.assert_allclose(start - array(head), 0.1 * np.sign(grad), rtol=1e-4)
    assert (tmp_path / "optim_net.ckpt").exists()
