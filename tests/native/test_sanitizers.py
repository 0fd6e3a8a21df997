"""The C++, built again with each sanitizer and run in a process of its own."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ms_optim import native
from tests.msrun import run_python
from tests.native import raw

HERE, SOURCES = Path(__file__).parent, native.library.PATH.with_name("csrc")
COMPILE = "g++", "-std=c++17", "-Og", "-fPIC", "-pthread", "-Wno-psabi"

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def runtime(name):
    path = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        pytest.skip(f"g++ has no {name} here")
    return path


def test_all_paths_pass_under_address_sanitizer_on_a_model_of_the_instructions(
    library, tmp_path, monkeypatch
):
    if "avx2" not in library.supported:
        pytest.skip("needs a processor with AVX2")
    preload = f"{runtime('libasan.so')} {runtime('libstdc++.so')}"
    command = *COMPILE, "-fsanitize=address"

    def compile_one(source):
        # The codes use only AVX2, which is not modelled.
        model = (
            () if source.stem.startswith("codes") else ("-include", HERE / "instruction_model.h")
        )
        subprocess.run([*command, *model, "-c", source], cwd=tmp_path, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, SOURCES.glob("*.cpp")))
    built = tmp_path / "model.so"
    subprocess.run([*command, "-shared", *tmp_path.glob("*.o"), "-o", built], check=True)
    monkeypatch.setenv("LD_PRELOAD", preload)
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    run_python(raw.__file__, tmp_path, built)


def test_thread_sanitizer_finds_no_race_in_the_pool(library, tmp_path):
    runtime("libtsan.so")
    sources = HERE / "pool_races.cpp", SOURCES / "pool.cpp", SOURCES / "isa.cpp"
    program = tmp_path / "pool_races"
    subprocess.run(
        [*COMPILE, "-fsanitize=thread", "-I", SOURCES, *sources, "-o", program], check=True
    )
    done = subprocess.run(program, capture_output=True, text=True, timeout=120)
    if "unexpected memory mapping" in done.stderr:
        pytest.skip("this ThreadSanitizer cannot start under this kernel's address randomisation")
    assert done.returncode == 0, done.stderr[-4000:]
