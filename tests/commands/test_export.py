"""`load_weights`, and the `export` command."""

import resource
import signal
import tracemalloc
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, nn
from safetensors.numpy import load_file

from ms_optim import AdamW, TrainStep, checkpoint, export_weights, load_weights
from ms_optim.checkpoint import Item, writing
from ms_optim.parallel import ShardLayout
from tests.support import array, normal
from tests.training.buffered import Buffered
from tests.training.nets import Mlp, assert_same_bits, grads, snapshot


class Wrapper(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.net, self.network_weight = net, Parameter(ms.Tensor(0.5, ms.float16), "network_weight")


def save(network, directory="run", tag=None):
    return TrainStep(network, AdamW(network.trainable_params())).save_checkpoint(directory, tag)


def test_mindspore_loads_the_export_into_the_bare_network(command):
    save(Wrapper(Mlp(seed=1)), tag="wanted")
    save(Wrapper(Mlp(seed=2)))
    result = command("export", "run", "out.safetensors", "--tag=wanted", "--strip_prefix=net")
    assert (result.status, result.out.split(",")[0]) == (0, "wrote 9 tensors")
    bare, loaded = Mlp(seed=3), ms.load_checkpoint("out.safetensors", format="safetensors")
    assert float(loaded["network_weight"]) == 0.5
    assert ms.load_param_into_net(bare, loaded) == ([], ["network_weight"])
    assert_same_bits(snapshot(bare), snapshot(Mlp(seed=1)))
    assert_same_bits(
        load_file("out.safetensors"), load_weights("run", "wanted", strip_prefix="net")
    )


def test_pytorch_computes_the_same_from_the_export(command):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    ours = nn.SequentialCell(nn.Dense(3, 5), nn.Tanh(), nn.Dense(5, 2))
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    assert command("export", save(nn.WithLossCell(ours, nn.MSELoss())), "a.safetensors").status == 0
    theirs.load_state_dict(load_file("a.safetensors"))
    x = normal((4, 3))
    expected = theirs(torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(ours(ms.Tensor(x)).asnumpy(), expected, atol=1e-6)


def test_persistent_buffers_leave_under_their_names_and_bfloat16_as_float32(tmp_path):
    network = Buffered(left=7)
    network.b.set_dtype(ms.bfloat16)
    save(nn.WithLossCell(network, nn.MSELoss()), tmp_path)
    expected = {"w": array(network.w), "b": array(network.b), "left.count": np.array([7, 7])}
    assert_same_bits(load_weights(tmp_path), expected)


def test_the_moving_average_takes_the_place_of_the_trained_weights(command):
    network = Buffered(left=7)
    step = TrainStep(network, nn.SGD([network.w], 1.0), average_decay=0.5)
    for _ in range(2):
        step(*grads(3, 3))  # w goes from 1 to -2, and to -5
    step.save_checkpoint("run")
    assert command("export", "run", "out.safetensors", "--average").status == 0
    exported = load_file("out.safetensors")
    np.testing.assert_allclose(exported["w"], (0.5 * -2 + -5) / 1.5, rtol=1e-6)
    assert (exported["b"][0], exported["left.count"][0], load_weights("run")["w"][0, 0]) == (
        1,
        7,
        -5,
    )


def test_shards_are_joined(tmp_path, monkeypatch):
    whole, reports = normal((4, 6)), []
    for rank in range(4):
        layout = ShardLayout((2, 3), rank, range(4), tp=2, tp_dim=1, op=2)
        rows, columns = 2 * (rank // 2), 3 * (rank % 2)
        item = Item(whole[rows : rows + 2, columns : columns + 3], layout)
        monkeypatch.setattr(writing, "rank", lambda rank=rank: rank)
        reports.append(
            writing._write_data(tmp_path / "t", f"{0:016}-rank{rank}-", {"model/w": item})
        )
    writing._commit(tmp_path / "t", reports, {})
    np.testing.assert_array_equal(load_weights(tmp_path)["w"], whole)
    writing._commit(tmp_path / "t", reports[:3], {})
    with pytest.raises(ValueError, match="lacks a part of model/w"):
        load_weights(tmp_path)


def test_an_export_holds_one_tensor_at_a_time(tmp_path):
    tensor = np.zeros(1 << 20, np.float32)
    checkpoint.save(tmp_path, "t", {f"model/{n}": Item(tensor) for n in range(6)}, {})
    tracemalloc.start()
    try:
        export_weights(tmp_path, tmp_path / "out.safetensors")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tensor.nbytes <= peak < 1.5 * tensor.nbytes


def test_bad_input_is_named_and_leaves_an_existing_file_as_it_was(refusal):
    folder, output = save(Mlp(), tag="t"), Path("out.safetensors")
    (data,) = folder.glob("*.safetensors")
    output.write_text("precious")
    twins = {"model/net.w": Item(np.zeros(1)), "model/w": Item(np.zeros(1))}
    checkpoint.save("twins", "t", twins, {})
    for arguments, message in [
        (("nowhere", output), "no such directory"),
        ((".", output), "has no 'latest'"),
        (("run", output, "--tag=other"), "'run/other' does not exist"),
        (("run", output, "--strip_prefix=firs"), "they start with first, norm, second"),
        (("twins", output, "--strip_prefix=net."), "net.w and w would have the same name"),
        (("run", output, "--average"), "has no moving average"),
        (("run", "missing/out.safetensors"), "no directory"),
        (("run", folder / "manifest.json"), "end in .safetensors"),
        (("run", data), "a checkpoint's own file"),
    ]:
        assert message in refusal("export", *arguments)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (700, limits[1]))  # a full disk
        assert "out.safetensors" in refusal("export", "run", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    data.write_bytes(data.read_bytes()[:-1] + b"?")
    assert "corrupted" in refusal("export", "run", output)
    assert output.read_text() == "precious"
    assert sorted(path.name for path in Path().iterdir()) == [output.name, "run", "twins"]
