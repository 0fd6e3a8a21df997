"""Time the TrainStep and the Trainer against the bare work, and measure a save's memory."""

import argparse

from ms_optim import checks
from ms_optim.benchmarks import timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=100, help="of each comparison")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    checks.integer("steps", args.steps)
    results = timing.begin(args)

    import mindspore as ms

    from ms_optim.benchmarks import training
    from ms_optim.optimizers import Muon

    ms.set_context(mode=ms.GRAPH_MODE)
    found = {
        **{f"checkpoint: {key}": value for key, value in training.save_overhead().items()},
        "TrainStep / TrainOneStepCell, Muon": training.step_overhead(Muon, args.steps),
        "TrainStep / TrainOneStepCell, nn.SGD": training.step_overhead(ms.nn.SGD, args.steps),
        "Trainer / TrainStep": training.trainer_overhead(args.steps),
    }
    for label, value in found.items():
        print(f"{label}: {value:.3f}")
    timing.write(args, {**results, **found})
    return 0
