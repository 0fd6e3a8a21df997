"""What kind of layer a Cell is. `mint.nn` shares its Linear, Embedding and LayerNorm with `nn`."""

import re

from mindspore import Parameter, mint, nn

DENSE = (nn.Dense, mint.nn.Linear, nn.BiDense)
CONVOLUTION = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.Conv1dTranspose,
    nn.Conv2dTranspose,
    nn.Conv3dTranspose,
    mint.nn.Conv1d,
    mint.nn.Conv2d,
    mint.nn.Conv3d,
    mint.nn.ConvTranspose2d,
)
EMBEDDING = (nn.Embedding, mint.nn.Embedding, nn.EmbeddingLookup)
SEQUENCE = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.MultiheadAttention)
STOCK = (*DENSE, *CONVOLUTION, *EMBEDDING, *SEQUENCE)

_NORM = re.compile(r"Norm([123]d|Ext)?$")


def is_norm(cell: nn.Cell) -> bool:
    """By its class's name, since they have no common base and every model writes an RMSNorm."""
    named = any(_NORM.search(kind.__name__) for kind in type(cell).__mro__)
    # A PreNorm wraps a layer, and is no norm.
    return named and not any(isinstance(inner, STOCK) for _, inner in cell.cells_and_names())


def is_depthwise(cell: nn.Cell) -> bool:
    groups = getattr(cell, "groups", None) or getattr(cell, "group", 1)
    return bool(1 < groups == cell.in_channels)


def is_vector(param: Parameter) -> bool:
    """Whether at most one dimension is longer than 1."""
    return sum(size > 1 for size in param.shape) < 2
