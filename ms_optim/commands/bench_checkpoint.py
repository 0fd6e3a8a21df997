"""Time saving, loading and exporting, for few parameters and for ten times as many."""

import argparse

from ms_optim import checks
from ms_optim.benchmarks import timing
from ms_optim.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parameters", type=int, default=100, help="of 16 by 16, under AdamW")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    counts = checks.integer("parameters", args.parameters), 10 * args.parameters
    checks.integer("rounds", args.rounds)
    results = timing.begin(args)

    from ms_optim.benchmarks import checkpoints

    found = checkpoints.times(counts, args.rounds)
    rows = [(name, f"{a:.4f}", f"{b:.4f}", f"{b / a:.1f}x") for name, (a, b) in found.items()]
    print(table(("seconds for parameters", *map(str, counts), "ratio"), rows))
    timing.write(args, {**results, "parameters": counts, "seconds": found})
    return 0
