"""Turning off the stock optimizers' way of sharing work among ranks."""

from mindspore import nn


class UndealtOptimizer(nn.Optimizer):
    """An optimizer that `enable_parallel_optimizer` leaves alone.

    The stock scheme deals whole parameters out to ranks, and refuses optimizers that it does not
    know. Ours are sharded by their model.
    """

    # As in `Graph`: an enclosing Cell's every call would visit each of the Cells inside.
    compile_phase = ""

    def _use_parallel_optimizer(self) -> None:
        self.use_parallel, self.optim_filter = False, (True,) * self.param_length
