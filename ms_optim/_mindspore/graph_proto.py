"""A compiled Cell's graph as a protocol buffer, whose schema MindSpore does not document."""

import pkgutil
from typing import Any

from mindspore import nn

from . import lookup


def compiled_graph(cell: nn.Cell, without: str) -> tuple[Any, tuple[int, ...]]:
    """The graph, or None and a warning; and the codes of the 16-bit floating types in it."""
    schema = lookup("mindspore.train:anf_ir_pb2", without=without)
    if schema is None:
        return None, ()
    model = schema.ModelProto()
    model.ParseFromString(cell.get_func_graph_proto())
    return model.graph, (schema.DT_FLOAT16, schema.DT_BFLOAT16)


def parse_mindir(data: bytes) -> Any:
    """An exported model. The simulation has no way to go on without the schema."""
    return pkgutil.resolve_name("mindspore.train.mind_ir_pb2:ModelProto").FromString(data)
