"""Routing by what each layer is. Layers have names that give nothing away, where that matters."""

import numpy as np
import pytest
from mindspore import Parameter, mint, nn, ops, recompute

from ms_optim import Muon
from ms_optim.model.routing import misrouted, route_network
from tests.support import parameters


def bare(*shape):
    return Parameter(np.zeros(shape, np.float32))


def muon_names(network):
    routes = route_network(network)
    return {param.name for param in network.get_parameters() if routes[id(param)].muon}


def route(network, param):
    return route_network(network)[id(param)]


def linear(inputs, outputs):
    return nn.Dense(inputs, outputs, has_bias=False)


class Conv1D(nn.Cell):
    """Hugging Face's, which is a dense layer stored as (inputs, outputs)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = bare(inputs, outputs), bare(outputs)

    def construct(self, x):
        return ops.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight)


class GPT2Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.ln_1, self.c_attn, self.c_proj = nn.LayerNorm((8,)), Conv1D(8, 24), Conv1D(8, 8)
        self.ln_2, self.c_fc, self.c_out = nn.LayerNorm((8,)), Conv1D(8, 32), Conv1D(32, 8)

    def construct(self, x):
        query, key, value = self.c_attn(self.ln_1(x)).split(8, -1)
        x = x + self.c_proj(ops.softmax(query @ key.T) @ value)
        return x + self.c_out(ops.gelu(self.c_fc(self.ln_2(x))))


class GPT2(nn.Cell):
    def __init__(self, classes=None):
        super().__init__()
        self.score = linear(8, classes) if classes else None
        self.wte, self.wpe = nn.Embedding(50, 8), mint.nn.Embedding(16, 8)
        self.h = nn.CellList([GPT2Block(), GPT2Block()])
        self.ln_f = nn.LayerNorm((8,))

    def construct(self, tokens):
        x = self.wte(tokens) + self.wpe(ops.arange(tokens.shape[1]))
        for i in range(len(self.h)):
            x = self.h[i](x)
        x = self.ln_f(x)
        return self.score(x) if self.score else x @ self.wte.embedding_table.T


@pytest.mark.parametrize("classes", [None, 3])
def test_gpt2(classes):
    network = GPT2(classes)
    layers = ("c_attn", "c_proj", "c_fc", "c_out")
    assert muon_names(network) == {f"h.{n}.{name}.weight" for n in (0, 1) for name in layers}
    assert route(network, network.h[0].c_proj.weight).transposed
    routes = route_network(network)
    spared = {p.name for p in network.get_parameters() if routes[id(p)].norm_or_bias}
    assert spared == {p.name for p in network.get_parameters() if p.ndim == 1}


class T5LayerNorm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = bare(8)

    def construct(self, x):
        return self.weight * x * ops.rsqrt((x * x).mean(-1, keep_dims=True))


class T5Stack(nn.Cell):
    def __init__(self, table):
        super().__init__(auto_prefix=True)
        self.embed_tokens, self.relative_attention_bias = table, nn.Embedding(32, 2)
        self.q, self.o, self.wi, self.wo = linear(8, 8), linear(8, 8), linear(8, 16), linear(16, 8)
        self.final_layer_norm = T5LayerNorm()

    def construct(self, tokens, buckets, memory=0):
        x = self.embed_tokens(tokens) + memory
        x += self.o(self.q(x) + self.relative_attention_bias(buckets))
        return self.final_layer_norm(x + self.wo(ops.relu(self.wi(x))))


class T5(nn.Cell):
    def __init__(self, tied):
        super().__init__()
        self.decoder = linear(8, 50)  # the head, met before the table that it is tied to
        self.shared = nn.Embedding(50, 8)
        self.first, self.second = T5Stack(self.shared), T5Stack(self.shared)
        if tied:
            self.decoder.weight = self.shared.embedding_table

    def construct(self, source, target, buckets):
        return self.decoder(self.second(target, buckets, memory=self.first(source, buckets)))


@pytest.mark.parametrize("tied", [False, True])
def test_t5(tied):
    network, layers = T5(tied), ("q", "o", "wi", "wo")
    assert muon_names(network) == {f"{s}.{n}.weight" for s in ("first", "second") for n in layers}
    assert route(network, network.decoder.weight).reason == (
        "an embedding" if tied else "the output head"
    )


class TwoHeads(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a, self.b = mint.nn.Linear(8, 8), nn.SequentialCell(linear(8, 8), linear(8, 2))
        self.head = linear(8, 8)  # hidden, whatever its name

    def construct(self, x):
        features = self.head(x)
        return {"policy": self.a(features), "value": self.b(features)}


def test_a_head_is_any_layer_whose_result_leaves_the_network():
    assert muon_names(TwoHeads()) == {"head.weight", "b.0.weight"}
    wrapped = nn.WithLossCell(
        nn.SequentialCell(linear(4, 8), nn.ReLU(), linear(8, 8)), nn.MSELoss()
    )
    assert muon_names(wrapped) == {"0.weight"}


def test_a_head_over_frozen_layers_is_still_a_head_but_a_lone_layer_is_none():
    network = nn.SequentialCell(linear(4, 8), linear(8, 8))
    network[0].weight.requires_grad = False
    assert not route(network, network[1].weight).muon
    assert muon_names(linear(8, 8)) == {"weight"}


def test_a_backbone_has_no_head():
    assert len(muon_names(nn.SequentialCell(GPT2Block(), GPT2Block()))) == 8
    assert len(muon_names(nn.SequentialCell(linear(4, 8), linear(8, 8), nn.BatchNorm1d(8)))) == 2
    assert len(muon_names(nn.SequentialCell(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3)))) == 2


def test_a_network_without_source_is_taken_in_the_order_of_declaration():
    construct = eval("lambda self, x: self.b(self.a(x))")
    network = type("Typed", (nn.Cell,), {"construct": construct})()
    network.a, network.b = linear(4, 8), linear(8, 2)
    assert muon_names(network) == {"a.weight"}


def test_without_a_construct_names_tell_further_heads():
    network = nn.Cell()
    network.hidden, network.score, network.mlp_head, network.z = (linear(8, 8) for _ in range(4))
    assert muon_names(network) == {"hidden.weight"}


class Encoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first = linear(8, 8)

    def construct(self, x):
        return self.first(x)


class Classifier(Encoder):
    def __init__(self):
        super().__init__()
        self.z, self.second = linear(8, 2), linear(8, 8)

    @property
    def broken(self):
        raise RuntimeError

    def construct(self, x):
        if self.training:
            x = x * self.broken
        return recompute(self.z, super().construct(x))


def test_a_parents_construct_and_a_wrapped_call_are_followed():
    assert muon_names(Classifier()) == {"first.weight", "second.weight"}


def test_convolutions():
    network = nn.SequentialCell(
        mint.nn.Conv1d(8, 16, 3),
        mint.nn.Conv1d(64, 64, 4, groups=64),
        nn.Conv2d(1, 8, 3),  # of a depthwise filter's shape
        nn.Conv2d(8, 16, 3, group=8),
        nn.Conv2d(16, 16, 3, group=2),
        nn.Conv1d(8, 16, 3),
        nn.Conv2dTranspose(16, 8, 3),
        nn.Conv2d(8, 10, 1),
    )
    assert muon_names(network) == {f"{n}.weight" for n in (0, 2, 4, 5, 6)}
    assert route(network, network[0].weight).view == (1, 16, 24)


class Own(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = bare(50, 8), bare(16, 8), bare(4, 8), bare(8, 8)
        self.e, self.f, self.g = bare(3, 8, 8), bare(8, 8), bare(8, 5)
        self.cls_token, self.gain, self.scale = bare(1, 1, 8), bare(1, 1, 1, 8), bare(32, 1, 1)
        self.filters, self.unread, self.unread_table = bare(8, 1, 4), bare(8, 8), bare(9, 2)
        self.recurrent, self.attention = nn.LSTM(8, 8), nn.MultiheadAttention(8, 2)
        self.product = ops.MatMul()

    def construct(self, tokens):
        x = self.a[tokens] + self.b[: tokens.shape[1]]
        x = ops.cat([self.c, self.cls_token, x]) * self.gain * self.scale
        weight = self.d.astype(x.dtype)
        x = ops.bmm(self.product(x, weight), self.e)
        x = self.attention(self.recurrent(ops.dense(x, self.f))[0], x, x)[0]
        return ops.matmul(x, self.g) + (self.f**2).sum()


def test_a_users_own_parameters_go_by_their_use_then_by_shape_and_name():
    network = Own()
    own = {name for name in muon_names(network) if "." not in name}
    assert own == {"d", "e", "f", "unread"}
    assert len(muon_names(network) - own) == 4
    reasons = [route(network, param).reason for param in (network.a, network.e, network.g)]
    assert reasons == ["an embedding", "a stack of matrices", "the output head"]
    assert route(network, network.scale).norm_or_bias


def test_what_looks_misrouted_by_name():
    suspects = {
        "shared.weight": (50, 8),
        "block.0.relative_attention_bias.weight": (32, 2),
        "score.weight": (2, 8),
        "mlp_head.weight": (2, 8),
        "head.fc.weight": (2, 8),
        "vit.head.weight": (2, 8),
        "cls_token": (1, 1, 8),
        "grn.gamma": (1, 1, 1, 8),
        "temperature": (32, 1, 1),
        "attn.relative_position_bias_table": (169, 3),
        "conv.weight": (16, 8, 3),
        "mixer.weight": (64, 1, 4),
        "dwconv.weight": (8, 1, 7, 7),
    }
    sound = {
        "wte.weight": (50, 8),
        "layers.0.head_mix.weight": (8, 8),
        "multi_head.weight": (8, 8),
        "mlp.shared_experts.up.weight": (8, 8),
        "experts.weight": (4, 8, 8),
        "conv1.weight": (6, 1, 5, 5),
        "blocks.0.fc.weight": (8, 8),
        "fc1.bias": (8,),
    }
    assert misrouted(parameters({**suspects, **sound})) == list(suspects)


class ModulesToSave(nn.Cell):
    """peft's wrapper of a layer that is trained in full. Its source does not say what it calls."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.original_module = linear(inputs, outputs)
        self.modules_to_save = nn.CellDict({"default": linear(inputs, outputs)})

    def construct(self, x):
        return self.name_cells()["modules_to_save"]["default"](x)


def test_a_head_that_peft_has_wrapped_gets_adamw_by_its_network():
    network = GPT2(classes=2)
    network.score = ModulesToSave(8, 2)
    assert muon_names(network) == muon_names(GPT2(classes=2))


def test_a_head_that_peft_has_wrapped_gets_adamw_by_its_name():
    wrappers = "modules_to_save.default", "original_module", "base_layer"
    heads = "score", "base_model.model.score", "base_model.model.head", "base_model.model.fc"
    hidden = "base_model.model.blocks.0.fc", "pre_classifier", "h.0.attn.c_attn"
    rules = {
        f"{layer}.{wrapper}.weight": "AdamW" if layer in heads else "Muon"
        for layer in heads + hidden
        for wrapper in wrappers
    }
    assert Muon([{"params": parameters(dict.fromkeys(rules, (4, 8)))}]).rule_names == rules


@pytest.mark.parametrize("kind", [nn.Conv2dTranspose, mint.nn.ConvTranspose2d])
def test_a_last_transposed_convolution_is_a_head_if_it_narrows(kind):
    assert muon_names(nn.SequentialCell(kind(8, 16, 4), kind(16, 3, 4))) == {"0.weight"}
    assert len(muon_names(nn.SequentialCell(kind(3, 8, 4), kind(8, 16, 4)))) == 2


def test_a_last_grouped_convolution_goes_by_its_channels():
    network = nn.SequentialCell(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 8, 3, group=2))
    assert muon_names(network) == {"0.weight"}


class OptionalHead(nn.Cell):
    def __init__(self):
        super().__init__()
        self.z = linear(8, 3)

    def construct(self, x, features=False):
        return x if features else self.z(x)


def test_a_head_that_can_be_bypassed_is_no_residual_block():
    assert muon_names(nn.SequentialCell(linear(8, 8), OptionalHead())) == {"0.weight"}


class AllTasks(nn.Cell):
    def __init__(self):
        super().__init__()
        self.trunk, self.tasks = linear(8, 8), nn.CellDict({"a": linear(8, 2), "b": linear(8, 3)})

    def construct(self, x):
        return {name: layer(self.trunk(x)) for name, layer in self.tasks.items()}


class EachTask(AllTasks):
    def construct(self, x):
        return [layer(self.trunk(x)) for layer in self.tasks.values()]


class OneTask(AllTasks):
    def construct(self, x, task):
        return self.tasks[task](self.trunk(x))


@pytest.mark.parametrize("kind", [AllTasks, EachTask, OneTask])
def test_heads_in_a_cell_dict(kind):
    assert muon_names(kind()) == {"trunk.weight"}
