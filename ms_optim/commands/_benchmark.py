"""What the `bench-*` commands share. Each has its flags, and `benchmarks` has the rest."""

import argparse
from functools import partial
from importlib import import_module
from typing import Any

from ms_optim.benchmarks import timing


def run(args: argparse.Namespace, name: str, *inputs: Any, pynative: bool = False) -> int:
    """Call `report(say, *inputs)` of a benchmark's module; write and `draw` what it returns."""
    results = timing.begin(args)

    import mindspore as ms

    ms.set_context(mode=ms.PYNATIVE_MODE if pynative else ms.GRAPH_MODE)
    benchmark = import_module(f"ms_optim.benchmarks.{name}")
    results |= benchmark.report(partial(print, flush=True), *inputs)
    timing.write(args, results)
    if getattr(args, "plot", None):
        benchmark.draw(args.plot, results)
    return 0
