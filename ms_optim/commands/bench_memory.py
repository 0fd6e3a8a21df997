"""Measure the peak memory and step time of whole processes, with offload and with swap."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ms_optim import checks
from ms_optim.benchmarks import timing

MIB = 1 << 20
# For each job and model: its size, and the rows or windows of a batch.
_SIZES: dict[str, dict[str, tuple[dict[str, int], int]]] = {
    "offload": {
        "residual": ({"width": 1024, "inner": 2048, "layers": 13}, 256),
        "gpt": ({"width": 768, "layers": 8, "heads": 12, "context": 64}, 4),
    },
    "reduction": {
        "residual": ({"width": 64, "inner": 256, "layers": 12}, 65536),
        "gpt": ({"width": 64, "layers": 12, "heads": 4, "context": 64}, 224),
    },
    "target": {
        "residual": ({"width": 64, "inner": 64, "layers": 32}, 65536),
        "gpt": ({"width": 32, "layers": 32, "heads": 1, "context": 32}, 3072),
    },
}
_CAP = 1300 * MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs, models = (*_SIZES, "cap"), ("residual", "gpt")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs, help="what to measure")
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="on what")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each process")
    parser.add_argument("--scratch", help="a directory on the disk to measure")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    checks.integer("steps", args.steps)
    results = timing.begin(args)
    for job in args.jobs:
        for model in args.models:
            size, rows = _SIZES["reduction" if job == "cap" else job][model]
            base = {"model": model, "size": size, "rows": rows, "steps": args.steps}
            runs = results[f"{job}, {model}"] = dict(
                _runs(job, {**base, "directory": args.scratch})
            )
            print(f"{job}, {model}: {_verdict(job, *runs.values())}")
            for label, found in runs.items():
                print(f"  {label}: {_line(found)}", flush=True)
            timing.write(args, results)
    return 0


def _runs(job: str, base: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if job == "offload":
        yield "plain", _process(base)
        yield "offloaded", _process({**base, "offload": True})
    elif job == "reduction":
        yield "plain", _process(base)
        yield "managed", _process({**base, "swap": {"reduction_memory": 600 * MIB}})
    elif job == "target":
        yield "all recomputed", (recomputed := _process({**base, "recompute": True}))
        yield (
            "managed",
            _process({**base, "swap": {"target_memory": recomputed["peak"] - 250 * MIB}}),
        )
    else:
        yield "plain", _process(base, _CAP)
        yield "managed", _process({**base, "offload": True, "swap": {"target_memory": _CAP}}, _CAP)


def _process(job: dict[str, Any], cap: int | None = None) -> Any:
    """The job's results, or None if its resident memory passed `cap` and it was killed."""
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "job.json"), Path(folder, "log")
        path.write_text(json.dumps(job))
        command = [sys.executable, "-m", "ms_optim.benchmarks.memory_job", str(path)]
        with log.open("w") as output:
            child = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        try:
            while cap and child.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    if child.memory_info().rss > cap:
                        return None
                time.sleep(0.02)
            if child.wait():
                raise OSError(f"a benchmark process failed: {log.read_text()[-1500:]}")
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()
        found = json.loads(path.read_text())
    return None if cap and found["peak"] > cap else found


def _verdict(job: str, before: Any, after: Any) -> str:
    if job == "cap":
        return f"a process is killed above {_CAP // MIB} MiB"
    saved, ratio = before["peak"] - after["peak"], after["seconds"] / before["seconds"]
    asked = {"reduction": "600 asked", "target": "250 asked"}.get(job)
    asked = asked or f"{saved / before['state']:.0%} of {before['state'] / MIB:.0f} MiB of state"
    return f"peak {saved / MIB:.0f} MiB lower ({asked}), step {ratio:.2f}x"


def _line(found: Any) -> str:
    if found is None:
        return "killed"
    return (
        f"peak {found['peak'] / MIB:.0f} MiB, page cache +{found['page_cache'] / MIB:.0f} MiB, "
        f"{found['seconds']:.2f} s per step, loss {found['loss']:.7g}"
        + (f"; {found['choices']}" if found["choices"] else "")
    )
