import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ms_optim.parallel import ShardLayout
from ms_optim.parallel.owners import assign_owners
from tests.msrun import msrun
from tests.parallel import sharded_worker as worker


def test_four_ranks_match_one_and_each_matrix_is_orthogonalised_once(tmp_path, library):
    msrun(worker.__file__, 4, tmp_path, timeout=500)
    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(4)]
    for name in ("qkv", "out", "router"):
        assert len({report["owners"][name] for report in reports}) == 1

    alone = worker.build(1, 1, 0, **worker.STEP)
    alone.load_checkpoint(tmp_path / "saved")  # of TP 2 × DP 2, in mid-accumulation
    library.take_flops()
    worker.feed(alone, 3, 1, 1, 0, 1)
    worker.expect(alone, worker.after_updates(2)[0], 1, 1, 0)
    assert sum(report["flops"] for report in reports) == 3 * library.take_flops()


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.sampled_from([2, 4, 8]))
def test_no_owner_has_more_than_one_matrix_above_another(costs, ranks):
    layouts = [ShardLayout((4, 4), 0, range(ranks), tp=2)] * len(costs)
    loads = np.bincount(assign_owners(layouts, costs), costs, ranks)
    assert loads.max() - loads.min() <= max(costs)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_layouts_slices_follow_mindformers_rule(tp):
    whole = np.arange(8 * 16).reshape(8, 16)
    for rank in range(4):
        shard = worker.shard(whole, "out", tp, 2, rank)
        assert (whole[ShardLayout(shard.shape, rank, range(4), tp, 1, 2).slices] == shard).all()
