import mindspore as ms
import pytest
from mindspore import nn, ops

from ms_optim._mindspore.graph_proto import compiled_graph
from ms_optim._mindspore.scopes import in_scope, recomputed_scope


class Square(nn.Cell):
    def construct(self, x):
        return ops.square(x)


def test_the_recomputed_scope_is_the_one_that_mindspore_gives():
    cell = Square()
    expected = recomputed_scope(cell)
    cell.recompute()
    assert cell.get_scope().startswith("recompute_")
    assert expected.startswith("recompute_")
    assert recomputed_scope(cell) == cell.get_scope()


def test_a_scope_names_the_operators_of_the_compiled_graph():
    class Outer(nn.Cell):
        def __init__(self):
            super().__init__()
            self.inner = Square()

        def construct(self, x):
            return self.inner(x)

    outer = Outer()
    vars(outer.inner).update(in_scope("recompute_Default/ours"))
    outer(ms.Tensor([2.0], ms.float16))
    graph, widths = compiled_graph(outer, "")
    (node,) = (node for node in graph.node if node.op_type == "Square")
    assert node.scope.startswith("recompute_")
    assert widths[node.output_type.tensor_type.elem_type] == 2


def test_without_scopes_or_the_schema_there_is_a_warning(monkeypatch):
    with pytest.warns(UserWarning, match="has no Cell._scope"):
        assert recomputed_scope(object()) == "recompute_Default"
    monkeypatch.delattr(ms.train, "anf_ir_pb2")
    with pytest.warns(UserWarning, match="so nothing is measured"):
        assert compiled_graph(Square(), "nothing is measured")[0] is None
