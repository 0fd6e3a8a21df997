"""The library, built again with a sanitizer, runs `raw.py` in a process of its own."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.msrun import run_python
from tests.native import raw


def sanitized(library, directory, monkeypatch, runtime, *flags):
    if not shutil.which("g++") or "avx2" not in library.supported:
        pytest.skip("needs g++, and a processor with AVX2")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip(f"g++ has no {runtime} here")
    command = ["g++", "-std=c++17", "-fPIC", "-pthread", "-Wno-psabi", *flags]

    def compile_one(source):
        subprocess.run([*command, "-c", source], cwd=directory, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, (library.path.parent / "csrc").glob("*.cpp")))
    built = directory / "sanitized.so"
    subprocess.run([*command, "-shared", *directory.glob("*.o"), "-o", built], check=True)
    monkeypatch.setenv("LD_PRELOAD", " ".join(runtimes))
    return built


def test_all_paths_pass_under_address_sanitizer_on_a_model_of_the_instructions(
    library, tmp_path, monkeypatch
):
    model = "-include", Path(__file__).with_name("instruction_model.h")
    built = sanitized(
        library, tmp_path, monkeypatch, "libasan.so", "-fsanitize=address", "-O1", *model
    )
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    run_python(raw.__file__, tmp_path, built)
