"""What our optimizers change of the stock one's inner workings."""

from collections.abc import Iterator
from contextlib import contextmanager

from mindspore import nn


class StockOptimizer(nn.Optimizer):
    """An `nn.Optimizer` that can be built a second time, and is not dealt out to ranks.

    `enable_parallel_optimizer` would give whole parameters to ranks, and refuses optimizers that
    it does not know. Ours are sharded by their model.
    """

    # As in `Graph`: an enclosing Cell's every call would visit each of the Cells inside.
    compile_phase = ""

    def _use_parallel_optimizer(self) -> None:
        self.use_parallel, self.optim_filter = False, (True,) * self.param_length

    @contextmanager
    def _keeping_subclasses_members(self) -> Iterator[None]:
        """Around a second `__init__`, which forgets all Parameters and Cells."""
        params, cells = self._params, self._cells
        yield
        # The rates are named by their group's place, so they must not come back.
        for old, new in (params, self._params), (cells, self._cells):
            own = (name for name in old if not name.startswith(("learning_rate", "weight_decay")))
            new.update({name: old[name] for name in own if name not in new})
