"""The plan as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..tables import table
from .plan import Entry
from .settings import Settings

_HEADER = (
    "parameter",
    "shape",
    "rule",
    "pieces",
    "shards",
    "owner",
    "runs on",
    "rate",
    "decay",
    "why",
)


def summarize(
    entries: Sequence[Entry],
    settings: Settings,
    runs_on: Mapping[int, str],
    owners: Mapping[str, int],
) -> str:
    rows = []
    for entry in entries:
        rate, decay = settings.describe(entry.index) if entry.rule else ("", "")
        layout = entry.layout
        rows.append(
            (
                entry.name,
                _shape(layout.whole_shape),
                entry.rule_name,
                ", ".join(_shape(piece.shape) for piece in entry.pieces),
                f"TP {layout.tp}, OP {layout.op}" if layout.sharded else "",
                str(owners.get(entry.name, "")),
                _runs_on(entry, runs_on),
                rate,
                decay if entry.decays or not entry.rule else "0",
                entry.reason,
            )
        )
    return table(_HEADER, rows)


def _runs_on(entry: Entry, runs_on: Mapping[int, str]) -> str:
    if entry.index not in runs_on:
        return "another rank" if entry.rule else ""
    rule: Any = entry.rule
    remark = entry.needs_matrices and rule.remark([piece.batch[1:] for piece in entry.pieces])
    return runs_on[entry.index] + (f", {remark}" if remark else "")


def _shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
