import contextlib
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from ms_optim.accuracy import npz

VERSION_1 = Path(__file__).parents[1] / "goldens/run_muon_format_1.npz"
RUN = {"losses": [1.0, 2.0, 100.0], "num_muon_m": 4, "muon_m_0": np.ones((2, 2))}


@pytest.fixture
def against_run(command):
    """Compare RUN, changed by the keywords, with RUN saved as MindFormers' runner saves it."""

    def run(*flags, **changes):
        arrays = {key: value for key, value in {**RUN, **changes}.items() if value is not None}
        npz.save("a.npz", arrays, {"momentum": 0.9})
        np.savez("b.npz", **RUN)
        return command("compare", "a.npz", "b.npz", *flags)

    return run


def test_a_match_prints_each_key_and_its_largest_error(against_run):
    result = against_run(losses=[1.00005, 2.0, 100.005])
    assert result.status == 0
    rows = [line.split() for line in result.out.splitlines()]
    assert ["losses", "5.00e-03", "ok"] in rows
    assert ["muon_m_0", "0.00e+00", "ok"] in rows


@pytest.mark.parametrize(
    ("changes", "report"),
    [
        ({"losses": [1.0, 2.001, 200.0]}, "first diverges at step 1: 2.001 and 2"),
        ({"losses": [1.0, 2.0]}, "shapes (2,) and (3,)"),
        ({"losses": [1.0, 3.0]}, "first diverges at step 1"),
        ({"losses": [1.0, 2.0, np.nan]}, "NaN"),
        ({"muon_m_0": np.ones((1, 2))}, "shapes (1, 2) and (2, 2)"),
        ({"muon_m_0": np.eye(2)}, "2 of 4 values differ"),
        ({"muon_m_0": None}, "missing from A"),
        ({"muon_m_1": [0.0]}, "missing from B"),
    ],
)
def test_a_mismatch_exits_1_and_says_where(against_run, changes, report):
    result = against_run(**changes)
    assert result.status == 1
    assert report in result.out


def test_tolerances_are_flags_but_counts_must_be_equal(against_run):
    assert against_run("--rtol", 0, "--atol", 0.5, losses=[1.4, 2, 100]).status == 0
    assert against_run("--rtol", 0.1, "--atol", 0, losses=[1.4, 2, 100]).status == 1
    assert against_run("--rtol", 0.1, "--atol", 0, losses=[1.0, 2, 109]).status == 0
    assert against_run("--atol", 9, num_muon_m=3).status == 1
    assert against_run("--rtol", "nan").status == 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_file_that_is_not_finite_does_not_match_itself(command, value):
    np.savez("a.npz", losses=[1.0, value])
    assert command("compare", "a.npz", "a.npz").status == 1


def test_the_plot_shows_both_files_by_their_literal_names(command, refusal):
    np.savez(r"$\oops$.npz", losses=[1.0, 2.0])
    np.savez("b.npz", losses=[1.0, 2.0, 3.0])
    assert command("compare", r"$\oops$.npz", "b.npz", "--plot_path", "plot.svg").status == 1
    assert r"A: $\oops$.npz" in Path("plot.svg").read_text()
    assert "B: b.npz" in Path("plot.svg").read_text()
    assert "must end in" in refusal("compare", "b.npz", "b.npz", "--plot_path", "b.npz")


def test_format_1_stays_readable_and_settings_that_differ_are_shown(command):
    """The file was written by `run-muon --backend reference`: it pins the format, not the maths."""
    command("run-muon", "--backend", "reference")
    assert command("compare", "output_muon.npz", VERSION_1).status == 0
    command("run-muon", "--backend", "reference", "--momentum", 0.5)
    assert "momentum: 0.5 in A, 0.95 in B" in command("compare", "output_muon.npz", VERSION_1).out


class MakesDirectory:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:900]), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps(MakesDirectory())), "not an npz"),
        (lambda path: np.savez(path, losses=[MakesDirectory()]), "'losses' holds a pickle"),
        (lambda path: np.savez(path, losses=["1.0"]), "not real numbers"),
        (lambda path: np.savez(path, losses=[]), "no results"),
        (lambda path: np.savez(path, format_version=2, **RUN), "format version 2"),
        (lambda path: np.savez(path, format_version=1, settings="[", **RUN), "'settings'"),
        (lambda path: np.savez_compressed(path, losses=np.zeros(20_000)), "limit"),
    ],
)
def test_a_bad_file_exits_2_with_its_name_and_the_cause(refusal, monkeypatch, write, cause):
    monkeypatch.setattr(npz, "MAX_BYTES", 100_000)
    write(Path("bad.npz"))
    line = refusal("compare", VERSION_1, "bad.npz")
    assert "bad.npz" in line
    assert cause in line
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_byte_is_refused_or_harmless(tmp_path, save):
    path = tmp_path / "run.npz"
    save(path, losses=RUN["losses"])
    intact = path.read_bytes()
    for place in range(len(intact)):
        path.write_bytes(intact[:place] + bytes([intact[place] ^ 0x0D]) + intact[place + 1 :])
        with contextlib.suppress(ValueError):
            assert npz.load(path).arrays["losses"].tolist() == RUN["losses"]
