"""Routing on mindcv's models, checked against facts that the router does not use."""

import pytest
from mindspore import nn
from mindspore.nn.utils import no_init_parameters

from ms_optim.model.routing import route_network

mindcv = pytest.importorskip("mindcv", reason="needs the models extra")

CLASSES = 37  # no hidden layer is this wide, so it tells the heads
NAMED = (
    "resnet18",
    "vit_b_32_224",
    "swin_tiny",
    "convnextv2_atto",
    "efficientnet_b0",
    "regnet_x_200mf",
)
# Auxiliary heads, heads of several layers or of a convolution, heads in a list, and own tables.
UNUSUAL = (
    "googlenet",
    "vgg11",
    "squeezenet1_1",
    "crossvit_9",
    "halonet_50t",
    "xcit_tiny_12_p16_224",
)


def build(name):
    if name.startswith("convnext"):  # it scales its head's weights, so they must exist
        return mindcv.create_model(name, num_classes=CLASSES)
    with no_init_parameters():
        return mindcv.create_model(name, num_classes=CLASSES)


def hidden_weights(model):
    layers = [c for _, c in model.cells_and_names() if isinstance(c, nn.Dense | nn.Conv2d)]
    weights = [layer.weight for layer in layers]
    return {w.name for w in weights if w.shape[0] != CLASSES and w.shape[1] != 1}


class Wrapper(nn.Cell):
    def __init__(self, model):
        super().__init__()
        self.vit, self.criterion = model, nn.CrossEntropyLoss()

    def construct(self, images, labels):
        logits = self.vit(images)
        return {"loss": self.criterion(logits, labels), "logits": logits}


@pytest.mark.parametrize("name", NAMED + UNUSUAL)
def test_only_hidden_dense_and_convolution_weights_get_muon(name):
    model = build(name)
    for wrap in (lambda m: m, lambda m: nn.WithLossCell(m, nn.CrossEntropyLoss()), Wrapper):
        routes = route_network(wrap(model))
        chosen = {param.name for param in model.trainable_params() if routes[id(param)].muon}
        assert chosen == hidden_weights(model)
        assert len(chosen) > 5
