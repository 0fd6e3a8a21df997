"""Which parameters get Muon when nobody says: by their layers, or by their names alone."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mindspore import Parameter, nn

from . import routing_layers as layers
from .routing_flow import Flow

MAX_LOGITS = "max_logits_val"  # in the name of a statistic, which gets no update

# Each is a whole part of the dotted name, in any letter case. A bare "head" or "output" counts
# only at the top of a network, where it cannot be a layer of an attention block.
_EMBEDDING = re.compile(
    r"(^|\.)(\w*embedding\w*|(\w+_)?(emb|embed|embeds)(_\w+|\d*)|wte|wpe)(\.|$)", re.IGNORECASE
)
_HEAD = re.compile(
    r"(^|\.)(lm_?head|output_layer|output_head|unembed\w*|classifier)(\.|$)"
    r"|^((model|net|network|backbone|transformer)\.)*(head|output)(\.weight)?$",
    re.IGNORECASE,
)
# These two are hints, for where nothing better is known.
_LIKE_A_TABLE = re.compile(
    r"embed|(^|[._])(emb|wte|wpe|pos|positions?|positional|rel|table|tokens?|bias)\d*([._]|$)"
    r"|^((model|net|network|backbone|transformer)\.)*shared\.weight$",
    re.IGNORECASE,
)
_LIKE_A_HEAD = re.compile(
    r"(^|\.)((?!multi_|conv_)(\w+_)?head(\.fc|\.\d+)?|score|classifier|logits|last_linear)"
    r"\.weight$|^(fc|output|output_layer)\.weight$",
    re.IGNORECASE,
)
# What peft puts into the names of a model that it wraps, and of the layers that it replaces.
_PEFT_MODEL = re.compile(r"^base_model\.model\.")
_PEFT_LAYER = re.compile(r"\.(modules_to_save\.[^.]+|original_module|base_layer)(?=\.)")


@dataclass(frozen=True)
class Route:
    """What a parameter is to an optimizer.

    Attributes:
        view: Its (matrices, rows, columns), where the shape alone would mislead.
        norm_or_bias: It is a bias, a gain or a token, which usually gets no weight decay.
        transposed: It is stored as (inputs, outputs), as in Hugging Face's Conv1D.
    """

    muon: bool
    reason: str
    view: tuple[int, int, int] | None = None
    norm_or_bias: bool = False
    transposed: bool = False


def is_statistic(name: str) -> bool:
    """Whether the Parameter of this name records logits for QK-clip, and so is no weight."""
    return MAX_LOGITS in name


def route_network(network: nn.Cell) -> dict[int, Route]:
    """The route of each of the network's parameters, frozen ones included, by its id."""
    flow = Flow(network)
    routes: dict[int, Route] = {}
    for path, cell in network.cells_and_names():
        for name, param in cell.parameters_and_names(expand=False):
            route = _by_layer(cell, name, param, flow)
            if _is_head(cell, f"{path}.{name}".lstrip("."), param, route, flow):
                route = replace(route, muon=False, reason="the output head")
            known = routes.get(id(param))
            # Of a tied weight's layers, an embedding has the last word.
            if known is None or known.muon or isinstance(cell, layers.EMBEDDING):
                routes[id(param)] = route
    return routes


def _by_layer(cell: nn.Cell, name: str, param: Parameter, flow: Flow) -> Route:
    shape = param.shape
    if len(shape) < 2:
        return Route(False, "fewer than two dimensions", norm_or_bias=True)
    if layers.is_norm(cell):
        return Route(False, "a norm's gain or bias", norm_or_bias=True)
    if isinstance(cell, layers.EMBEDDING) or id(param) in flow.looked_up:
        return Route(False, "an embedding")
    as_one = (1, shape[0], math.prod(shape[1:])) if len(shape) == 3 else None
    if name == "weight" and isinstance(cell, layers.DENSE + layers.CONVOLUTION):
        convolves = isinstance(cell, layers.CONVOLUTION)
        if convolves and layers.is_depthwise(cell):
            return Route(False, "a depthwise filter", as_one)
        return Route(True, "a convolution" if convolves else "a dense layer", as_one)
    if reason := _no_matrix(shape):
        return Route(False, reason, norm_or_bias=layers.is_vector(param))
    if not isinstance(cell, layers.STOCK):
        if id(param) in flow.elementwise - flow.applied:
            return Route(False, "a table: no layer multiplies by it")
        kind = type(cell).__name__
        if _LIKE_A_TABLE.search(name) or (len(shape) == 2 and "Embedding" in kind):
            return Route(False, "named as a table")
        if len(shape) > 3 or (as_one and "Conv" in kind):
            return Route(True, "a convolution", as_one)
    if as_one:
        return Route(True, "a stack of matrices")
    bias = getattr(cell, "bias", None)
    by_bias = isinstance(bias, Parameter) and shape[:1] != bias.shape == shape[1:]
    return Route(True, "a matrix", transposed=by_bias or type(cell).__name__ == "Conv1D")


def _no_matrix(shape: tuple[int, ...]) -> str | None:
    """Why no layer would multiply by a parameter of this shape, if its shape tells."""
    if sum(size > 1 for size in shape) < 2:
        return "a gain or a token"
    if shape[0] == 1:
        return "a table that the batch shares"
    if len(shape) == 3 and 1 in shape:
        return "a depthwise filter"
    return None


def _is_head(cell: nn.Cell, path: str, param: Parameter, route: Route, flow: Flow) -> bool:
    if not route.muon or isinstance(cell, layers.SEQUENCE):
        return False
    if id(param) in flow.hidden and id(param) not in flow.unread:
        return False
    if param.ndim > 2 and not isinstance(cell, layers.DENSE):
        # A convolution that predicts is pointwise or narrows; any other makes features.
        # The shape alone misleads where a kernel is transposed or grouped.
        outputs, inputs = param.shape[:2]
        if isinstance(cell, layers.CONVOLUTION):
            outputs, inputs = cell.out_channels, cell.in_channels
        predicts = math.prod(param.shape[2:]) == 1 or outputs < inputs
        if route.reason != "a convolution" or not predicts:
            return False
    if flow.hidden and id(param) in flow.last:  # a network of one layer has no head
        return True
    return _named_like_a_head(path)


def _named_like_a_head(name: str) -> bool:
    return bool(_LIKE_A_HEAD.search(_PEFT_LAYER.sub("", _PEFT_MODEL.sub("", name))))


def misrouted(params: Iterable[Parameter]) -> list[str]:
    """The names of those that `default_route` gives Muon, but that look like no hidden matrix."""
    chosen = [param for param in params if default_route(param)[0]]
    return [param.name for param in chosen if _looks_misrouted(param)]


def _looks_misrouted(param: Parameter) -> bool:
    shape, name = param.shape, param.name
    # The first convolution of a grey image has a depthwise filter's shape too.
    depthwise = len(shape) > 3 and shape[1] == 1 and re.search("dw|depth", name, re.IGNORECASE)
    kernel_as_stack = len(shape) == 3 and "conv" in name.lower()
    named = _LIKE_A_TABLE.search(name) or _named_like_a_head(name)
    return bool(_no_matrix(shape) or depthwise or kernel_as_stack or named)


def default_route(param: Parameter) -> tuple[bool, str]:
    """Whether `param` gets Muon by its name and shape, and why. Checkpoints depend on it."""
    if len(param.shape) < 2:
        return False, "fewer than two dimensions"
    wrapped = _PEFT_LAYER.search(param.name)
    if _HEAD.search(param.name) or (wrapped and _named_like_a_head(param.name)):
        return False, "named as the output head"
    if _EMBEDDING.search(param.name):
        return False, "named as an embedding"
    return True, {2: "a matrix", 3: "a batch of matrices"}.get(len(param.shape), "a kernel")
