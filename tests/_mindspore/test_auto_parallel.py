import mindspore as ms

from ms_optim._mindspore.auto_parallel import op_threshold_bytes


def test_the_threshold_is_the_contexts_in_kilobytes():
    assert op_threshold_bytes() == 64 * 1024
    try:
        ms.set_auto_parallel_context(parallel_optimizer_config={"parallel_optimizer_threshold": 3})
        assert op_threshold_bytes() == 3 * 1024
    finally:
        ms.reset_auto_parallel_context()
