import mindspore as ms
import pytest

from ms_optim._mindspore import lookup


@pytest.mark.filterwarnings("error")
def test_a_name_is_found_wherever_this_release_keeps_it():
    assert lookup("mindspore.gone:Cell", "mindspore:nn.Cell", without="") is ms.nn.Cell


def test_a_missing_name_costs_a_warning_that_says_what_is_lost():
    with pytest.warns(UserWarning, match="has no mindspore.nn._gone, so nothing is freed"):
        assert lookup("mindspore.nn:_gone", without="nothing is freed") is None
