"""`dry-run`'s answer to whether a job fits in a device's memory."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Mapping
from multiprocessing.pool import ThreadPool
from typing import Any

from ms_optim.integrations.mindformers import pipeline
from ms_optim.integrations.mindformers.config import Config, get, parallel_size
from ms_optim.integrations.mindformers.estimate import Estimate, Probe
from ms_optim.integrations.mindformers.footprint import Footprint
from ms_optim.tables import mebibytes, table

_MARGIN, _GROUP_BYTES = 0.1, 400 << 20
_UNITS = {"": 30, "G": 30, "M": 20, "T": 40}
_MOST_AT_ONCE, _SECONDS_BETWEEN_LINES = 4, 30
_KEYS = ("peak_bytes", "reserved_bytes", "weights_bytes", "state_bytes", "margin_bytes", "fits")


def size(name: str, value: Any) -> int:
    """The bytes of "58GB". As in MindFormers' YAMLs, GB means GiB; so does no unit."""
    found = re.fullmatch(
        r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(?:([GMT])I?B?)?", str(value).strip().upper()
    )
    if not found or not float(found[1]):
        raise ValueError(f"{name} must be a size above 0, as 58GB or 512MB, but got {value!r}")
    return int(float(found[1]) * 2 ** _UNITS[found[2] or ""])


def side_by_side(tasks: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each task's result or ValueError or OSError, by its label. It prints its progress."""

    def attempt(label: str) -> tuple[str, Any]:
        try:
            return label, tasks[label]()
        except (ValueError, OSError) as error:
            return label, error

    start, results = time.monotonic(), dict[str, Any]()
    with ThreadPool(min(os.cpu_count() or 1, _MOST_AT_ONCE)) as pool:  # each waits for a process
        pending = pool.imap_unordered(attempt, tasks)
        while len(results) < len(tasks):
            try:
                label, results[label] = pending.next(_SECONDS_BETWEEN_LINES)
            except multiprocessing.TimeoutError:
                label = "still compiling"
            seconds = time.monotonic() - start
            print(f"[{len(results)}/{len(tasks)}, {seconds:.0f} s] {label}", flush=True)
    return results


class Question:
    """What to measure of a job, and what follows from the figures.

    Args:
        whole, cut: The job as given, and as `--layers` left it.
        rank: The one rank that was asked about, or None.

    Attributes:
        probes: What to measure with our optimizer, by label. The first is `cut` on that rank.
    """

    def __init__(self, whole: Config, cut: Config, rank: int | None) -> None:
        self.whole, self.cut, self.rank = whole, cut, rank or 0
        self.estimate: Estimate | None = None
        self.obstacle: Exception | None = None
        self.probes: dict[str, Probe] = {}
        self.own = self._label((cut, self.rank))
        self.is_one_of_many = rank is not None and parallel_size(cut, "pipeline_stage") > 1
        try:
            if cut != whole:
                self.estimate = Estimate(whole, pipeline.layer_count(cut))
                self.labels = {name: self._label(job) for name, job in self.estimate.probes.items()}
            elif rank is None and parallel_size(cut, "pipeline_stage") > 1:
                for stage in pipeline.heaviest_candidates(cut):
                    self._label((cut, stage.rank))
        except (ValueError, TypeError, OSError) as error:
            self.obstacle = error

    def _label(self, probe: Probe) -> str:
        for label, known in self.probes.items():
            if known == probe:
                return label
        purpose = "" if probe[0] == self.cut else f", for the estimate ({len(self.probes)})"
        self.probes[label := f"memory of rank {probe[1]}{purpose}"] = probe
        return label

    def answer(
        self, measured: Mapping[str, Any], theirs: Footprint | None, limit: int | None
    ) -> tuple[str, dict[str, Any]]:
        """The text to print, and the report, from each probe's footprint or error."""
        if isinstance(own := measured[self.own], Exception):
            return unknown(own)
        columns = {"ours": own} | ({"MindFormers": theirs} if theirs else {})
        compiled = {
            "compiled": {"rank": self.rank, **_figures(own)},
            "mindformers": theirs and _figures(theirs),
        }
        try:
            rank, found = self._heaviest(measured)
        except (ValueError, TypeError, OSError) as error:
            verdict, report = unknown(error)
        else:
            if found is not own:
                title = "whole job (estimate)" if self.estimate else "heaviest stage"
                columns[f"ours, {title}"] = found
            margin = round(_MARGIN * found.peak) + found.groups * _GROUP_BYTES
            report = _figures(found) | {
                "margin_bytes": margin,
                "fits": None if limit is None else found.peak + margin <= limit,
                "rank": rank,
                "added_groups": found.groups,
            }
            verdict = self._verdict(report, limit)
        return f"{_table(self.rank, columns)}\n\n{verdict}", report | compiled

    def _heaviest(self, measured: Mapping[str, Any]) -> tuple[int, Footprint]:
        for result in (self.obstacle, *(measured[label] for label in self.probes)):
            if isinstance(result, Exception):
                raise result
        if self.estimate:
            probed = {name: measured[label] for name, label in self.labels.items()}
            stage, found = self.estimate.heaviest(probed)
            return stage.rank, found
        label = max(self.probes, key=lambda label: measured[label].peak)
        return self.probes[label][1], measured[label]

    def _verdict(self, report: dict[str, Any], limit: int | None) -> str:
        peak, margin = mebibytes(report["peak_bytes"]), mebibytes(report["margin_bytes"])
        who = f"Rank {self.rank}" if self.is_one_of_many and not self.estimate else "The job"
        if self.estimate:
            peak = f"an estimated {peak}"
            who = f"The whole job of {pipeline.layer_count(self.whole)} layers"
        need = f"{peak} MiB on rank {report['rank']}, and a margin of {margin}"
        if limit is None:
            line = f"{who} needs {need}. Give --memory to learn whether that fits."
        else:
            verb = "fits" if report["fits"] else "does not fit"
            line = f"{who} {verb} in {mebibytes(limit)} MiB: it needs {need}."
        selective = get(self.whole, "recompute_config.select_recompute")
        if self.estimate and selective and isinstance(selective, list | dict):
            line += " The estimate leaves select_recompute out, so it is too high."
        groups = f"{report['added_groups']} here"
        return (
            f"{line}\nNot counted: kernels' workspaces, gaps between tensors, and HCCL's buffers. "
            f"The margin is {_MARGIN:.0%} of the peak, and {_GROUP_BYTES >> 20} MiB for each "
            f"communication group that our optimizer adds, {groups}. The model's own groups lie "
            "outside max_device_memory."
        )


def unknown(reason: Any) -> tuple[str, dict[str, Any]]:
    """The text and the report where there is no answer."""
    text = f"Whether the job fits in memory is not known: {reason}"
    return text, dict.fromkeys(_KEYS) | {"error": str(reason)}


def _figures(footprint: Footprint) -> dict[str, Any]:
    sizes = footprint.peak, footprint.reserved, footprint.total("weights"), footprint.total("state")
    return dict(zip(_KEYS, sizes))


def _table(rank: int, columns: Mapping[str, Footprint]) -> str:
    def column(footprint: Footprint) -> list[str]:
        peak, reserved, weights, state = _figures(footprint).values()
        return [*map(mebibytes, (weights, state, peak - weights - state, peak, reserved))]

    labels = "weights", "optimizer state", "gradients, activations and the rest", "peak", "reserved"
    rows = list(zip(labels, *map(column, columns.values())))
    return table((f"MiB on the Ascend back end, rank {rank}", *columns), rows)
