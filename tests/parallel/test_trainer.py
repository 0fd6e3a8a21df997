import pytest

from ms_optim import CheckpointHook
from tests.msrun import msrun
from tests.parallel import resizing_worker
from tests.parallel import trainer_worker as worker
from tests.parallel.resizing_worker import DATA
from tests.trainer.test_resume import Seen, echoing


@pytest.mark.slow
def test_two_ranks_share_their_data_their_metrics_and_their_errors(tmp_path):
    msrun(worker.__file__, 2, tmp_path, timeout=500)
    assert sorted(path.name for path in tmp_path.glob("done*")) == ["done0", "done1"]


@pytest.mark.slow
def test_a_checkpoint_of_three_ranks_at_an_epochs_end_loads_on_one(tmp_path):
    def resumed(name, place, **options):
        hooks = (seen := Seen()), (counting := resizing_worker.ByRank()), CheckpointHook(9)
        trainer = echoing(tmp_path / f"{name}_{place}", DATA[name], *hooks, **options)
        trainer.load_checkpoint()
        counting.count, saved_by = counting.count
        assert saved_by == 0
        trainer.fit()
        return seen.items

    msrun(resizing_worker.__file__, 3, tmp_path)
    for name in DATA:
        assert resumed(name, "end") == list(range(12))
    with pytest.raises(ValueError, match="inside an epoch of 2 batches, but an epoch now has 6"):
        resumed("sequence", "middle")
    rest = [*range(6, 12), *range(12)]
    assert resumed("sequence", "middle", batch_size=6) == resumed("stream", "middle") == rest
