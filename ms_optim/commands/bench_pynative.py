"""Time an update of 96 LoRA tensors in PyNative, against nn.AdamWeightDecay."""

import argparse

from ms_optim import checks
from ms_optim.benchmarks import timing
from ms_optim.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15, help="turns of each contender")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    checks.integer("rounds", args.rounds)
    results = timing.begin(args)

    import mindspore as ms

    from ms_optim.benchmarks import pynative

    ms.set_context(mode=ms.PYNATIVE_MODE)
    found = pynative.measure(args.rounds)
    stock = found[pynative.STOCK]["each"]
    rows = [
        (name, f"{own['each'] * 1e3:.1f}", f"{own['each'] / stock:.2f}x", f"{own['first']:.1f}")
        for name, own in found.items()
    ]
    print(table(("optimizer", "ms", "time against stock", "first update, s"), rows))
    timing.write(args, {**results, "seconds": found})
    return 0
