"""A network with buffers, whose layers can be registered in either order."""

import numpy as np
from mindspore import Tensor, nn

from tests.training.nets import Linear


class Holder(nn.Cell):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("count", Tensor(np.full(2, value, np.int64)))
        self.register_buffer("cache", Tensor(np.full(1, value, np.float32)), persistent=False)


class Buffered(Linear):
    def __init__(self, **values):
        super().__init__()
        for name, value in values.items():
            setattr(self, name, Holder(value))

    def counts(self):
        return {name: int(cell.count.asnumpy()[0]) for name, cell in self.name_cells().items()}
