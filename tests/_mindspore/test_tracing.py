from mindspore import ops

from ms_optim._mindspore.tracing import trace


def test_it_gives_shapes_that_no_memory_could_hold():
    def shapes(x):
        return ops.broadcast_to(x, (1 << 20, 1 << 20)).reshape(4, -1).shape

    assert trace(shapes) == (4, 1 << 38)
