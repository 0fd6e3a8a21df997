"""Time a step under msrun, with and without owners and shard_state."""

import argparse
import json
import tempfile
from pathlib import Path

from ms_optim import checks
from ms_optim.benchmarks import timing
from ms_optim.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, choices=(2, 4, 8), default=2, help="the ranks")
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
    rows = []
    for name in ranks[0]:
        most = {key: max(rank[name][key] for rank in ranks) for key in ranks[0][name]}
        figures = most["seconds"] * 1e3, most["flops"] / 1e9, most["state"] / 2**20
        rows.append((name, *(f"{figure:.0f}" for figure in figures)))
    print(table(("busiest rank", "ms", "GFLOP", "MiB of state"), rows))
    timing.write(args, {**results, "measured": ranks})
    return 0
