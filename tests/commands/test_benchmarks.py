"""The benchmarks run and report consistently. Nothing here depends on a time."""

import json
from pathlib import Path

import pytest

from ms_optim.benchmarks.convergence import Runner

pytestmark = pytest.mark.usefixtures("library")
SHORT = "--num_steps 4 --trials 3 --seeds 2 --width 8 --layers 1 --batch_size 2 --only normuon"


def test_convergence_goes_on_after_an_interruption_and_each_run_starts_afresh(
    command, refusal, monkeypatch
):
    train, runs = Runner.__call__, []

    def counted(runner, *settings):
        runs.append((runner, settings))
        if len(runs) == 2:
            raise KeyboardInterrupt
        return train(runner, *settings)

    monkeypatch.setattr(Runner, "__call__", counted)
    assert command("bench-convergence", *SHORT.split()).status == 130
    assert "normuon" in command("bench-convergence", *SHORT.split()).out
    saved = json.loads(Path("convergence.json").read_text())["runs"]
    assert len(runs) - 1 == len(saved) == 2 * (3 + 1 + 2)
    assert Path("convergence.png").exists()

    runner, settings = runs[-1]
    again, first = train(runner, *settings), list(saved.values())[-1]
    assert [point[2] for point in again] == [point[2] for point in first]
    assert "another --json" in refusal("bench-convergence", *SHORT.split(), "--seeds", 3)
