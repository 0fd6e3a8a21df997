"""Averaging gradients, on the simulated cluster."""

import numpy as np
from mindspore import Tensor, nn
from mindspore.communication import get_rank

from ms_optim.parallel import ShardLayout
from ms_optim.simulation import Cluster, Job, compile_ranks
from ms_optim.training import reduction
from tests.support import normal

WORLD = 4
# Each gradient's shape, and the parts that its weight is cut into.
GRADIENTS = [((2, 3), 1), ((4,), 2), ((5,), 1), ((2, 2), 4), ((4, 5), 1), ((2, 2), 2), ((3,), 1)]


class Averaged(nn.Cell):
    def __init__(self):
        super().__init__()
        layouts = [ShardLayout(shape, get_rank(), range(WORLD), tp) for shape, tp in GRADIENTS]
        self.average = reduction.Average(layouts)

    def construct(self, *grads):
        return self.average(grads)


def build():
    reduction._BUCKET_SIZE = 12  # in this rank's own process
    return Job(Averaged(), [Tensor(np.zeros(shape, np.float16)) for shape, _ in GRADIENTS])


def test_gradients_are_averaged_over_their_replicas_one_bucket_at_a_time():
    programs = compile_ranks(build, WORLD)
    grads = [
        normal((WORLD, *shape), n).astype(np.float16) for n, (shape, _) in enumerate(GRADIENTS)
    ]
    for rank, means in enumerate(Cluster(programs).call(list(zip(*grads)))):
        for mean, grad, (_, tp) in zip(means, grads, GRADIENTS, strict=True):
            expected = grad[rank % tp :: tp].astype(np.float32).mean(0)
            np.testing.assert_allclose(mean, expected, rtol=1e-6)
            assert (mean.shape, mean.dtype) == (expected.shape, np.float32)
    sent = [node.type.shape for node in programs[0].main.nodes if node.kind == "AllReduce"]
    assert [np.prod(shape) for shape in sent] == [6 + 5, 20, 3, 4 + 4]
