import mindspore.dataset as ds
import numpy as np

from ms_optim._mindspore.pipeline_seed import pipeline_seed


def order(seed):
    pipeline = ds.NumpySlicesDataset(np.arange(20), ["x"], shuffle=True)
    with pipeline_seed(seed):
        return [int(x) for (x,) in pipeline.create_tuple_iterator(num_epochs=1, output_numpy=True)]


def test_it_decides_a_pipelines_order_and_leaves_the_other_seeds():
    before = ds.config.get_seed(), np.random.get_state()[1].tolist()
    with pipeline_seed(7):
        assert (ds.config.get_seed(), np.random.get_state()[1].tolist()) == (7, before[1])
    assert order(1) == order(1) != order(2)
    assert ds.config.get_seed() == before[0]
