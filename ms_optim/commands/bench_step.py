"""Time one optimizer step against PyTorch and MindSpore, on the same cores."""

import argparse
from importlib.util import find_spec
from typing import Any

from ms_optim import checks, plots
from ms_optim.benchmarks import timing
from ms_optim.benchmarks.workloads import WORKLOADS
from ms_optim.tables import table

_FLOAT32 = "torch float32", "torch gram float32"
_BFLOAT16 = "torch muon", "torch gram bfloat16"
# Each of ours, and its groups of peers. It is held against the fastest of each group.
_PEERS = {
    "float32": (_FLOAT32,),
    "rational": (_FLOAT32, ("torch rational",), ("float32",)),
    "rational int16": ((*_FLOAT32, *_BFLOAT16, "torch rational"), ("rational",)),
    "int16": (_FLOAT32 + _BFLOAT16, ("torch muon",), ("float32",)),
    "bfloat16": (_FLOAT32 + _BFLOAT16, ("torch muon",)),
    "cubic5": (("float32",),),
    "normuon": (("float32",),),
    "cautious": (("float32",),),
    "graph": (_FLOAT32, ("torch float32",)),
    "adamw": (("torch adamw",), ("mindspore adamw",)),
    "adamw direct": (("torch adamw",),),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = (*WORKLOADS, "errors", "growth")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="what to measure")
    parser.add_argument("--only", nargs="+", help="the contenders to time, by their printed names")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each contender")
    parser.add_argument("--plot", help="draw the speed-ups to this file")
    timing.add_json_argument(parser)


def run(args: argparse.Namespace) -> int:
    checks.integer("rounds", args.rounds)
    if not find_spec("torch"):
        raise ValueError("this benchmark needs PyTorch: pip install 'ms_optim[peers]'")
    results = timing.begin(args)

    import mindspore as ms
    import torch

    from ms_optim.benchmarks import step

    ms.set_context(mode=ms.GRAPH_MODE)
    torch.set_num_threads(results["machine"]["threads"])
    names = [*step.OURS, *step.PEERS]
    native_bfloat16 = "avx512_bf16" in results["machine"]["has"]
    if not native_bfloat16:
        names = [name for name in names if name not in _BFLOAT16]
        print("no bfloat16 instructions: PyTorch would emulate them, so those peers are not timed")
    names = [checks.choice("contender", name, names) for name in args.only or names]
    peaks = {"float32": step.peak_rate(torch.float32)}
    if native_bfloat16 and "bfloat16" in names:
        peaks["bfloat16"] = max(peaks["float32"], step.peak_rate(torch.bfloat16))
    results.update(peak_flops=peaks, workloads={})
    print("peak product rate:", ", ".join(f"{k} {v / 1e9:.0f} GFLOP/s" for k, v in peaks.items()))
    for name in (name for name in WORKLOADS if name in args.parts):
        results["workloads"][name] = found = step.measure(WORKLOADS[name], names, args.rounds)
        found["speed_ups"] = {name: _speed_ups(name, found["seconds"]) for name in names}
        print(f"\n{_times(name, found, peaks)}", flush=True)
    if "errors" in args.parts:
        ours = "float32", "int16", "bfloat16", "rational", "rational int16", "graph"
        muons = (*ours, *_FLOAT32, "torch rational", *_BFLOAT16)
        shapes = ((256, 768), (512, 128), (256, 256))
        results["errors"] = {f"{r}x{c}": step.errors((r, c), muons) for r, c in shapes}
        for shape, found in results["errors"].items():
            rows = [(name, *(f"{x:.1e}" for x in row.values())) for name, row in found.items()]
            print("\n" + table((f"error at {shape}", *found["float32"]), rows))
    if "growth" in args.parts:
        results["growth"] = found = step.growth(args.rounds)
        few, many = found.values()
        rows = [
            (k, f"{few[k] * 1e3:.0f}", f"{many[k] * 1e3:.0f}", f"{many[k] / few[k]:.1f}x")
            for k in few
        ]
        print("\n" + table(("ms for matrices of 64x192", "100", "1000", "ratio"), rows))
    timing.write(args, results)
    if args.plot:
        _draw(args.plot, results["workloads"])
    return 0


def _speed_ups(name: str, seconds: dict[str, float]) -> dict[str, float]:
    timed = ([peer for peer in group if peer in seconds] for group in _PEERS.get(name, ()))
    fastest = [min(group, key=seconds.__getitem__) for group in timed if group]
    return {peer: seconds[peer] / seconds[name] for peer in fastest}


def _times(workload: str, found: dict[str, Any], peaks: dict[str, float]) -> str:
    rows = []
    for name, seconds in found["seconds"].items():
        ratios = ", ".join(f"{x:.2f}x {peer}" for peer, x in found["speed_ups"][name].items())
        rate = share = room = ""
        if name in found["flops"]:
            rate = f"{found['flops'][name] / seconds / 1e9:.0f}"
            room = f"{found['workspace'][name]:.2f}x"
        if peak := peaks.get("float32" if name == "rational" else name):
            share = f"{found['flops'][name] / seconds / peak:.0%}"
        rows.append((name, f"{seconds * 1e3:.1f}", rate, share, room, ratios))
    return table((workload, "ms", "GFLOP/s", "of peak", "workspace", "speed against"), rows)


def _draw(path: str, workloads: dict[str, Any]) -> None:
    with plots.panels(path, max(len(workloads), 1)) as axes:
        for panel, (workload, found) in zip(axes, workloads.items()):
            bars = {
                f"{name} / {peer}": ratio
                for name, ratios in found["speed_ups"].items()
                for peer, ratio in ratios.items()
            }
            panel.barh(list(bars), list(bars.values()))
            panel.axvline(1, color="black")
            panel.set(title=workload, xlabel="times as fast")
