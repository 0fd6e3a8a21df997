import pytest
from mindspore import nn

from ms_optim._mindspore.prefixes import prefixes_names


@pytest.mark.parametrize(("auto_prefix", "name"), [(True, "inner.weight"), (False, "weight")])
def test_it_tells_how_a_cell_names_its_childrens_parameters(auto_prefix, name):
    cell = nn.Cell(auto_prefix=auto_prefix)
    cell.inner = nn.Dense(1, 1)
    assert (prefixes_names(cell), cell.inner.weight.name) == (auto_prefix, name)
