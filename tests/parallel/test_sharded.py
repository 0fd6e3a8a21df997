import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ms_optim.parallel import ShardLayout
from ms_optim.parallel.owners import assign_owners, assign_replica_groups, plan_rounds
from tests.msrun import msrun
from tests.parallel import replicated_worker
from tests.parallel import sharded_worker as worker


@pytest.mark.slow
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


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.slow
def test_replicas_that_shard_their_state_match_one_process(world, tmp_path, library):
    msrun(replicated_worker.__file__, world, tmp_path)
    shares = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(world)]
    for measure in ("state", "work"):
        assert sum(share[measure] for share in shares) == pytest.approx(1)
        assert max(share[measure] for share in shares) <= 1.35 / world
    if world == 3:
        alone = worker.build(1, 1, 0, **worker.STEP)
        alone.load_checkpoint(tmp_path / "saved")
        worker.feed(alone, 3, 1, 1, 0, 1)
        worker.expect(alone, worker.after_updates(2)[0], 1, 1, 0)


@given(
    st.lists(st.tuples(st.integers(64, 160), st.integers(64, 160)), min_size=20, max_size=60),
    st.integers(2, 4),
)
def test_keepers_get_even_shares_of_both_work_and_state(shapes, world):
    layouts = [ShardLayout(shape, 0, range(world)) for shape in shapes]
    costs, sizes = [r * c * min(r, c) for r, c in shapes], [r * c for r, c in shapes]
    ranks = [group.start for group in assign_replica_groups(layouts, costs, sizes)]
    for weights in (costs, sizes):
        assert np.bincount(ranks, weights).max() <= 1.35 / world * sum(weights)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(1, 400))
def test_a_round_is_within_the_bucket_or_its_largest_matrix(rows, bucket_size):
    layouts = [ShardLayout((n, 4), 0, range(4), tp=2) for n in rows]
    rounds = plan_rounds(layouts, assign_owners(layouts, rows), bucket_size)
    slots = [[[8 * rows[n] for n in slot] for slot in each.values()] for each in rounds]
    assert sorted(n for each in rounds for slot in each.values() for n in slot) == [
        *range(len(rows))
    ]
    for sizes in slots:
        assert max(map(sum, sizes)) <= max(bucket_size, *(n for slot in sizes for n in slot))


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
