"""Build a MindFormers YAML's job with our optimizer, and compile one rank of it, without a device.

It prints what the optimizer does with each parameter, and the update's cost beside that of
MindFormers' own optimizer. It needs no data set and no weights.
"""

import argparse
import os
import re
from dataclasses import asdict
from typing import Any

from ms_optim.integrations.mindformers import REGISTER_PATH, report
from ms_optim.integrations.mindformers import config as configs

_NOT_CHECKED = (
    "Not checked: Ascend's kernels and their speed, whether the job fits in memory, the numbers, "
    "the other ranks, data, checkpoints and callbacks. The costs are counts from shapes."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="the job's YAML")
    parser.add_argument("--rank", type=int, default=0, help="the rank to compile")
    parser.add_argument(
        "--layers", type=int, help="keep this many layers, and fit the pipeline to them"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, as optimizer.type=Muon; null removes it (default: none)",
    )
    parser.add_argument(
        "--ours_only", action="store_true", help="do not compile MindFormers' optimizer as well"
    )


def run(args: argparse.Namespace) -> int:
    configs.require_mindformers()
    config = configs.read(args.config)
    for assignment in args.set:
        configs.override(config, assignment)
    changes = [] if args.layers is None else configs.cut_layers(config, args.layers)
    configs.check(config)
    world, kind = configs.world_size(config), config["optimizer"]["type"]
    if args.rank not in range(world):
        cut = " with these layers" if any("pipeline_stage" in line for line in changes) else ""
        raise ValueError(f"rank {args.rank} is outside the job's ranks{cut}, 0 to {world - 1}")
    print(f"{args.config}: {kind}, rank {args.rank} of {world}; {report.parallelism(config)}")
    for line in changes:
        print(f"changed for --layers: {line}")
    print("compiling...", flush=True)

    from ms_optim.simulation import UnknownOperatorError, cost

    program = _compile(config, args.rank, ours=True)
    print(f"\n{report.parameter_table(program)}\n")
    for message in program.notes.warnings:
        print(f"warning: {message}")
    theirs = None
    if not args.ours_only:
        try:
            theirs = asdict(cost(_compile(config, args.rank, ours=False)))
        except (ValueError, UnknownOperatorError) as error:
            print(f"MindFormers' own {kind} gives no figures for this job: {error}")
    try:
        print(f"{report.cost_table(asdict(cost(program)), theirs)}\n")
    except (ValueError, UnknownOperatorError) as error:  # as in a schedule of the user's own
        print(f"The update's cost is not counted: {error}\n")
    print(f"MindFormers' training step compiles around ms_optim's {kind}.\n{_NOT_CHECKED}")
    if "auto_register" not in config["optimizer"]:
        print(f"To switch the job, add under optimizer: auto_register: ms_optim_register.{kind}")
    if not os.environ.get("REGISTER_PATH"):
        print(f"The job needs: export REGISTER_PATH={REGISTER_PATH}")
    return 0


def _compile(config: configs.Config, rank: int, ours: bool) -> Any:
    from ms_optim.integrations.mindformers.comparison import compile_job

    try:
        return compile_job(config, [rank], ours=ours)[0]
    except Exception as error:  # MindFormers and the compiler refuse a config with any class
        # The compiler's messages go on with its call stack, under a rule.
        reason = " ".join(str(error).partition("\n---")[0].split())[:600]
        # For some, the compiler only logs the cause.
        if logged := re.findall(r"^\[ERROR\] PARALLEL.*?\] \w+\] (.*)", str(error.__cause__), re.M):
            reason += f" ({logged[0][:300]})"
        label = "" if type(error) in (ValueError, TypeError) else f"{type(error).__name__}: "
        raise ValueError(label + reason) from error
