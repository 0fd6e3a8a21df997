"""A Cell that is compiled as a graph of its own, and whose memory can be given back."""

from contextlib import ExitStack
from typing import Any

from mindspore import nn

from . import lookup
from .dicts import differentiable_dicts
from .draws import keeping_draws


class Graph(nn.Cell):
    """The outermost Cell of a compiled graph."""

    # Cell's property of this name hands the phase down to every Cell inside at every call, which
    # takes longer than the rest of the call's Python. Only the outermost one's is read.
    compile_phase = ""

    def compile(self, *inputs: Any) -> None:
        with differentiable_dicts(), ExitStack() as compiling:
            self.__dict__["compiling"] = compiling
            compiling.callback(self.__dict__.pop, "compiling")
            super().compile(*inputs)

    def check_names(self) -> None:
        # `compile` runs at every call, and gets here only if its graph is new.
        super().check_names()
        if compiling := vars(self).get("compiling"):
            compiling.enter_context(keeping_draws(self))

    def parameters_dict(self, recurse: bool = True) -> Any:
        # MindSpore holds on to this dict from a compile until the next one of any Cell.
        self.__dict__["handed_over"] = parameters = super().parameters_dict(recurse)
        return parameters

    def discard(self) -> None:
        """Let go of the Cells inside, and of what the compiled operators hold.

        That can be gigabytes, and MindSpore keeps a Cell that it has compiled for good.
        """
        vars(self).get("handed_over", {}).clear()
        for name in list(self._cells):
            delattr(self, name)
        if not self.compile_cache:
            return
        executor = lookup(
            "mindspore.graph.api:_cell_graph_executor",
            "mindspore.common.api:_cell_graph_executor",
            without="the memory of a graph that is replaced is not freed",
        )
        if executor is not None:
            # Given the Cell too, it would have others that take the same inputs compiled again.
            executor.del_net_res(None, self.compile_cache)
            self.compile_cache.clear()
