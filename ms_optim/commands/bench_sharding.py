"""Compare one owner per matrix with every rank repeating the iteration, under msrun."""

import argparse
import json
import tempfile
from pathlib import Path

from ms_optim import checks
from ms_optim.benchmarks import timing
from ms_optim.benchmarks.workloads import blocks
from ms_optim.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, choices=(2, 4, 8), default=2, help="the TP size")
    parser.add_argument("--rounds", type=int, default=5, help="steps of each contender")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    checks.integer("rounds", args.rounds)
    results = timing.begin(args)

    from ms_optim.benchmarks import sharding
    from ms_optim.parallel.launch import run_on_loopback

    with tempfile.TemporaryDirectory() as folder:
        script = Path(
            folder, "worker.py"
        )  # away from the package, whose modules would shadow others
        script.write_text(Path(sharding.__file__).read_text())
        run_on_loopback([str(script), str(args.rounds)], args.workers, Path(folder), 1800)
        ranks = [json.loads(Path(folder, f"rank{n}.json").read_text()) for n in range(args.workers)]
    planned = sharding.calculate(sharding.MEASURED, args.workers, args.workers)
    sent = {"owners": planned["MiB with owners"], "repeating": planned["MiB when repeating"]}
    rows = [
        (
            name,
            str(rank),
            f"{x['seconds'] * 1e3:.0f}",
            f"{x['flops'] / 1e9:.1f}",
            f"{sent[name]:.0f}",
        )
        for rank, found in enumerate(ranks)
        for name, x in found.items()
    ]
    print(table(("measured", "rank", "ms", "GFLOP", "MiB sent, by the plan"), sorted(rows)))

    large = {n: sharding.calculate(blocks(8192, 80), n, 8) for n in (8, 64, 256, 1024)}
    print("\ncalculated, not measured: 80 blocks of width 8192, each matrix in 8 shards")
    figures = [
        (str(n), *(f"{x:.4g}" if x < 1 else f"{x:.0f}" for x in row.values()))
        for n, row in large.items()
    ]
    print(table(("devices", *large[8]), figures))
    timing.write(args, {**results, "measured": ranks, "sent MiB": sent, "calculated": large})
    return 0
