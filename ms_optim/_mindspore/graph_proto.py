"""A compiled Cell's graph as a protocol buffer, whose schema MindSpore does not document."""

import pkgutil
import re
from typing import Any

from mindspore import nn

from . import lookup

FRONT_END_ONLY = "export.inspection"  # a Cell of this `phase` compiles without any back end


def compiled_graph(cell: nn.Cell, without: str) -> tuple[Any, dict[int, int]]:
    """The graph, or None and a warning; and by the code of each type, its bytes per element."""
    schema = lookup("mindspore.train:anf_ir_pb2", without=without)
    if schema is None:
        return None, {}
    model = schema.ModelProto()
    model.ParseFromString(cell.get_func_graph_proto())
    bits = {code: re.search(r"\d+", name) for name, code in schema.DataType.items()}
    return model.graph, {code: int(found[0]) // 8 if found else 1 for code, found in bits.items()}


def parse_mindir(data: bytes) -> Any:
    """An exported model. The simulation has no way to go on without the schema."""
    return pkgutil.resolve_name("mindspore.train.mind_ir_pb2:ModelProto").FromString(data)
