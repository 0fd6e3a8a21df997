import pytest

from tests.msrun import msrun
from tests.parallel import trainer_worker as worker
from tests.trainer.test_resume import Seen, echoing, numbers


@pytest.mark.slow
def test_two_ranks_share_their_data_their_metrics_and_their_errors(tmp_path):
    msrun(worker.__file__, 2, tmp_path, timeout=500)
    assert sorted(path.name for path in tmp_path.glob("done*")) == ["done0", "done1"]
    for name, data in ("sequence", numbers(8)), ("stream", worker.streamed):
        echoing(tmp_path / "graph" / name, data, seen := Seen()).fit(resume=True)
        assert seen.items == list(range(8))
