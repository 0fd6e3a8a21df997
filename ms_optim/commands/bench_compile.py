"""Time the graph back end to its first update, for few parameters and for ten times as many."""

import argparse

from ms_optim import checks
from ms_optim.benchmarks import timing
from ms_optim.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=10, help="of 3 parameters each")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    counts = checks.integer("layers", args.layers), 10 * args.layers
    results = timing.begin(args)

    import mindspore as ms

    from ms_optim.benchmarks.compiling import first_update

    ms.set_context(mode=ms.GRAPH_MODE)
    first_update(1, clip=True)  # the compiler's own start would flatter the ratio
    found = {
        name: [first_update(count, clip) for count in counts]
        for name, clip in (("Muon", False), ("with QK-clip", True))
    }
    rows = [(name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}x") for name, (a, b) in found.items()]
    print(table(("seconds for parameters", *(str(3 * n) for n in counts), "ratio"), rows))
    timing.write(args, {**results, "seconds": found})
    return 0
