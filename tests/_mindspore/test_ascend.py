import mindspore as ms
from mindspore.communication import GlobalComm, create_group, get_group_size, get_rank

from ms_optim.simulation import on_ranks


def whereabouts():
    create_group("some", [3, 700])
    ranks = get_rank(), get_group_size(), get_rank("some"), get_group_size("some")
    return ms.get_context("device_target"), *ranks


def test_a_child_process_becomes_a_rank_of_an_ascend_cluster_and_this_one_does_not():
    assert on_ranks(whereabouts, 1024, [700]) == [("Ascend", 700, 1024, 1, 2)]
    assert ms.get_context("device_target") == "CPU"
    assert not GlobalComm.INITED
