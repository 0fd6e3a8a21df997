"""Fine-tuning a tiny GPT-2 that Hugging Face's library made, with that library as the judge."""

import json
import os
import re
import shutil
import signal
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ms_optim.commands import main
from ms_optim.lm import passages
from ms_optim.lm.pretrained import Pretrained
from ms_optim.lm.text import read_text

tokenizers = pytest.importorskip("tokenizers", reason="needs the finetune extra")
hub = pytest.importorskip("huggingface_hub", reason="needs the finetune extra")
torch = pytest.importorskip("torch", reason="needs the peers extra")

TEXT = read_text()[:20_000]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", reason="needs the peers extra")


@pytest.fixture(scope="module")
def original(tmp_path_factory, transformers):
    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=400, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"vocab_size": 400, "n_positions": 48, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    for weight in model.parameters():  # so that biases, gains and attention all matter
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def model(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return shutil.copytree(original, tmp_path / "tiny")


def finetune(*flags):
    usual = ("--model", "tiny", "--text", "text.txt", "--num_steps", "6", "--learning_rate", "0.02")
    return main(["finetune-lm", *usual, *flags])


def pytorchs_loss(transformers, folder):
    model, info = transformers.GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    _, rows = passages.split(passages.passages(TEXT, Pretrained(str(folder)).tokenizer, 48), 32)
    assert len({len(row) for row in rows}) > 5
    batches = [torch.tensor(row).long()[None] for row in rows]
    losses = [model(batch, labels=batch).loss.item() for batch in batches]
    return np.average(losses, weights=[len(row) - 1 for row in rows])


@pytest.mark.parametrize(
    "flags", [[], ["--optimizer", "adamw", "--average", "0.5", "--layer_stats"]]
)
def test_pytorch_gives_the_same_loss_before_training_and_after(model, transformers, capsys, flags):
    assert finetune(*flags) == 0
    first, last = map(float, re.search(r"loss (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert first == pytest.approx(pytorchs_loss(transformers, model), abs=1e-4)
    assert last == pytest.approx(pytorchs_loss(transformers, "finetune_lm/model"), abs=1e-4)
    assert last < first - 0.1
    assert os.path.getsize("finetune_lm/loss.png")


def test_a_run_that_is_stopped_resumes_to_the_same_weights(model, monkeypatch, capsys):
    from ms_optim.lm.finetune import Curves

    def stop(self, trainer):
        if trainer.iter == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    flags = ("--accumulation_steps", "2")
    assert finetune(*flags, "--work_dir", "whole") == 0
    monkeypatch.setattr(Curves, "before_train_iter", stop, raising=False)
    with pytest.raises(SystemExit):
        finetune(*flags)
    assert finetune("--resume") == 2
    assert "--accumulation_steps was 2" in capsys.readouterr().err
    assert finetune(*flags, "--resume") == 0
    whole, resumed = (
        load_file(f"{run}/model/model.safetensors") for run in ("whole", "finetune_lm")
    )
    np.testing.assert_equal(resumed, whole)


def test_passages_keep_every_token_in_order_and_old_files_load(model):
    weights = load_file(model / "model.safetensors")
    old = {name.removeprefix("transformer."): x.astype(np.float16) for name, x in weights.items()}
    save_file({**old, "h.0.attn.bias": np.ones((1, 1, 48, 48))}, model / "model.safetensors")
    tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(model))
    (model / "tokenizer.json").unlink()
    pretrained = Pretrained(str(model))
    assert set(pretrained.weights) == set(weights)
    found = passages.passages(TEXT, pretrained.tokenizer, 10**6)
    assert np.concatenate(found).tolist() == pretrained.tokenizer.encode(TEXT).ids


def set_config(**values):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **values}))

    return change


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (set_config(model_type="bert"), (), "of type 'bert'"),
        (set_config(activation_function="relu"), (), "activation_function must be"),
        (set_config(n_layer=3), (), "other weights .* no transformer.h.2.ln_1.weight"),
        (set_config(n_layer=1), (), "other weights .* also has transformer.h.1"),
        (set_config(n_embd=32), (), r"wte.weight is \(400, 16\), not \(400, 32\)"),
        (set_config(vocab_size=300), (), "has 400 tokens, but the model has 300"),
        (lambda m: (m / "model.safetensors").unlink(), (), "has no model.safetensors"),
        (lambda m: (m / "model.safetensors").write_text("text"), (), "is no safetensors file"),
        (lambda m: (m / "tokenizer.json").write_text("{"), (), "tokenizer .* cannot be read"),
        (lambda m: (m / "config.json").write_text("{"), (), "is not JSON"),
        (lambda m: (m.parent / "text.txt").write_text("Short."), (), "give a longer text"),
        (None, ("--model", "./absent"), "is no folder"),
        (None, ("--model", "a/b/c"), "neither a folder nor a name"),
        (None, ("--context", "49"), "the model has 48 positions"),
        (None, ("--output", "tiny"), "would replace the model"),
        (None, ("--average", "1"), r"average must be in \[0, 1\)"),
    ],
)
def test_bad_input_is_named_before_any_work(model, capsys, change, flags, message):
    if change:
        change(model)
    assert finetune(*flags) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not os.path.exists("finetune_lm")


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """Points the client at a port of this machine."""
    download = hub.hf_hub_download

    def use(port):
        local = {"endpoint": f"http://127.0.0.1:{port}", "cache_dir": tmp_path / "cache"}
        monkeypatch.setattr(hub, "hf_hub_download", partial(download, token=False, **local))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return use


def test_an_unknown_name_and_no_network_are_told_apart(model, use_hub, capsys):
    asked = []

    class Unknown(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(401)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Unknown) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_hub(server.server_port)
        status = finetune("--model", "nobody/nothing")
        server.shutdown()
    assert (status, asked) == (2, ["/nobody/nothing/resolve/main/config.json"])
    assert "Hugging Face has no such model" in capsys.readouterr().err
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(deaf.getsockname()[1])
        assert finetune("--model", "nobody/nothing") == 2
    assert "check the network" in capsys.readouterr().err
