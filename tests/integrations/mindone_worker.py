"""mindone's models and trainers, in a process of their own, in PyNative."""

import importlib
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
import pytest
from mindone.peft import LoraConfig, get_peft_model
from mindone.transformers import GPT2LMHeadModel
from mindone.transformers.data.data_collator import numpy_default_data_collator
from mindspore import Tensor, mint, nn, ops
from safetensors.numpy import load_file
from transformers import GPT2Config

from ms_optim import AdamW, Muon, TrainStep
from tests.integrations.snippets import run_snippet
from tests.support import array, error, normal
from tests.training.nets import assert_same_bits, snapshot

mint.addmm = lambda bias, x, weight: ops.matmul(x, weight) + bias  # a CPU has no such kernel

IDS = np.arange(12, dtype=np.int32).reshape(2, 6)
LABELS = np.where(IDS < 9, IDS, -100)  # five predictions in the first row, and two in the second
ROWS = [{"input_ids": IDS[n : n + 1], "labels": LABELS[n : n + 1]} for n in range(2)]


def gpt2():
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return drawn(GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, use_cache=False)))


def drawn(model):
    for seed, param in enumerate(model.trainable_params()):
        param.set_data(Tensor(0.5 * normal(param.shape, seed)))
    return model


def loss_of(model):
    return model(input_ids=Tensor(IDS), labels=Tensor(LABELS))["loss"]


def micro_batches_give_the_gradient_of_the_whole_batch():
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = drawn(get_peft_model(gpt2(), config))
    weights = model.trainable_params()
    starts, grads = list(map(array, weights)), ms.grad(lambda: loss_of(model), None, weights)()
    step = TrainStep(model, nn.SGD(weights, 1.0), accumulation_steps=2, weight_key="labels[:, 1:]")
    for row in ROWS:
        step(**row)
    for weight, start, grad in zip(weights, starts, grads, strict=True):
        assert error(start - array(weight), array(grad)) < 1e-4


def a_peft_model_trains_and_resumes_in_our_trainer():
    first, second = (run_snippet("PeftModel", model=gpt2(), batches=ROWS)["model"] for _ in "12")
    assert float(loss_of(first)) < float(loss_of(gpt2())) - 0.01
    assert_same_bits(snapshot(second), snapshot(first))  # its own adapter began from other draws
    assert len(load_file("adapter/adapter_model.safetensors")) == 2


def our_optimizer_trains_in_mindones_trainer():
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS)] * 6
    model = gpt2()
    before = float(loss_of(model))
    found = run_snippet(
        "mindone's trainer", model=model, rows=rows, collate=numpy_default_data_collator
    )
    assert int(found["optimizer"].global_step) == 6
    assert float(loss_of(model)) < before - 0.05


def zero_is_refused_before_it_slices_anything():
    """mindone's own wrapper, which is told that it is the first of two ranks."""
    zero = importlib.import_module("mindone.trainers.zero")
    world = {"get_group_size": lambda _: 2, "get_rank": lambda _: 0}
    with (
        mock.patch.multiple(zero, _get_parallel_mode=lambda: "data_parallel", **world),
        mock.patch.object(zero.ZeroHelper, "set_comm_ops"),
    ):
        for kind, stage in (AdamW, 1), (Muon, 2), (AdamW, 3):
            layer = nn.Dense(4, 4)
            optimizer = kind(layer.trainable_params())
            held = [*optimizer.parameters, *optimizer.state_parameters]
            optimizer(tuple(ops.ones_like(weight) for weight in optimizer.parameters))
            shapes = [param.shape for param in held]
            with pytest.raises(ValueError, match="mindone's ZeRO; use zero_stage=0"):
                zero.ZeroHelper(optimizer, stage).split_params()
            assert [param.shape for param in held] == shapes


if __name__ == "__main__":
    micro_batches_give_the_gradient_of_the_whole_batch()
    a_peft_model_trains_and_resumes_in_our_trainer()
    zero_is_refused_before_it_slices_anything()
    our_optimizer_trains_in_mindones_trainer()
    Path("done").touch()
