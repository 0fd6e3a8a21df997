"""Data-parallel ranks with `shard_state`, against the same optimizer without it."""

import json
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore.communication import get_group_size, get_rank, init

from ms_optim import AdamW, Lion, ModelLayout, Muon, Offload, TrainStep, native
from tests.model.test_layout import MultiHead, Network
from tests.parallel import sharded_worker as sharded
from tests.support import array, gradients, parameters, tensors

# Twenty matrices of uneven sizes, and some biases.
MANY = {f"w{n}": (8 + 3 * (n % 7), 10 + 5 * (n % 4)) for n in range(20)}
MANY |= {f"b{n}": (7 + n,) for n in range(3)}


def state_size(optimizer):
    return sum(slot.parameter.size for slot in optimizer.state_slots())


def compare(kind, shapes, dtype=ms.float32, **options):
    """This rank's share of the state and of the matrix products."""
    weights, sizes, flops = [], [], []
    for shard_state in (True, False):
        optimizer = kind(parameters(shapes, dtype), 0.01, shard_state=shard_state, **options)
        native.load().take_flops()
        for step in range(3):
            optimizer(tensors(gradients(optimizer.parameters, step)))
        weights.append([array(weight) for weight in optimizer.parameters])
        sizes.append(state_size(optimizer))
        flops.append(native.load().take_flops())
    for ours, alone in zip(*weights):
        np.testing.assert_allclose(ours, alone, 0, 1e-5)
    return {"state": sizes[0] / sizes[1], "work": flops[0] / max(flops[1], 1)}


def check_training_and_checkpoints(rank, world):
    """With NorMuon, QK-clip and offload. It saves in mid-accumulation, for other world sizes."""
    options = {"shard_state": True, "offload": Offload("all", ".")}
    step = sharded.build(1, 1, rank, options=options, **sharded.STEP)
    for index in range(3):
        sharded.feed(step, index, 1, 1, rank, world)
    step.save_checkpoint("saved")
    step.load_checkpoint("saved")
    sharded.feed(step, 3, 1, 1, rank, world)
    sharded.expect(step, sharded.after_updates(2)[0], 1, 1, rank)


def check_clipping_in_bfloat16():
    """Only the rank that keeps a weight has its master."""
    network = Network(MultiHead())
    weight = network.layer.q.weight
    weight.set_dtype(ms.bfloat16)
    expected = array(weight).copy()
    expected[:3] /= 2  # the first head's query takes the square root of 100 / 400
    layout = ModelLayout(network, attention=MultiHead.declared)
    optimizer = Muon(network.trainable_params(), 0.0, model=layout, shard_state=True)
    network.layer.max_logits.max_logits_val.set_data(ms.Tensor([400.0, 1, 1, 1]))
    optimizer(tensors(gradients(optimizer.parameters, 0)))
    np.testing.assert_array_equal(array(weight), expected)


def check_disagreement(rank):
    network = sharded.Network(1, 1, rank)
    optimizer = AdamW(network, shard_state=rank == 0)
    with pytest.raises(ValueError, match="shard_state: ranks disagree"):
        TrainStep(network, optimizer)(*sharded.whole_gradients(0).values())


if __name__ == "__main__":
    ms.set_context(mode=ms.GRAPH_MODE)
    init()
    RANK, WORLD = get_rank(), get_group_size()
    shares = compare(Muon, MANY)
    if WORLD == 2:
        check_disagreement(RANK)
        compare(Lion, {"a": (3, 4), "b": (5,)}, ms.bfloat16)
        check_clipping_in_bfloat16()
    else:
        compare(Muon, {"only": (6, 4)}, backend="graph")  # more ranks than matrices
        check_training_and_checkpoints(RANK, WORLD)
    Path(f"rank{RANK}.json").write_text(json.dumps(shares))
