from unittest import mock

from ms_optim.parallel import agreement


def test_a_dry_run_takes_the_other_ranks_to_agree_without_asking_them(monkeypatch):
    monkeypatch.setenv("MS_SIMULATION_LEVEL", "1")
    monkeypatch.setattr(agreement, "world_size", lambda: 3)
    with mock.patch("mindspore.ops.AllGather", side_effect=AssertionError):
        assert agreement.together(lambda: {"items": 4}) == 3 * [{"items": 4}]
