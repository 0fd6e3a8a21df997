"""Planning Muon: each parameter's rule, layout and pieces."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter

from ..engine.plan import Entry, Piece, Run
from ..model import pieces as splits
from ..model.routing import MAX_LOGITS, default_route
from ..newton_schulz.batches import batch_shape
from ..parallel import ShardLayout, plan_layouts, shapes_are_global
from ..parallel.agreement import Facts, agree
from ..parallel.owners import matrix_shape


def plan_muon(
    params: Sequence[Parameter],
    model: Any,
    marked: Mapping[int, bool],
    *,
    rms: float,
    piece_scale: str,
    native: bool,
) -> tuple[Entry, ...]:
    """`marked` holds the groups' `use_muon`, by the parameter's id."""
    muon_filter = None if model is None else model.get_muon_filter()
    routes = [_route(param, muon_filter, marked.get(id(param))) for param in params]
    layouts = plan_layouts(params, model, [rule == "muon" for rule, _ in routes])
    entries = []

    def describe() -> Facts:
        functions = None if model is None else model.make_model_muon_fns()
        for param, (rule, reason), layout in zip(params, routes, layouts):
            if rule != "muon":
                entries.append(Entry(param.name, rule, reason, layout))
                continue
            if len(param.shape) < 2:
                raise ValueError(
                    f"{param.name}: Muon needs two or more dimensions, but it has shape "
                    f"{param.shape} and is chosen by {reason}"
                )
            split, merge, found = _split(param, layout, model, functions, native)
            pieces = _pieces(found, rms, piece_scale, unsplit=model is None)
            entries.append(Entry(param.name, rule, reason, layout, pieces, split, merge))
        return {entry.name: {"pieces": [p.shape for p in entry.pieces]} for entry in entries}

    if any(layout.sharded for layout in layouts):
        agree(describe)
    else:
        describe()
    if not any(entry.rule == "muon" for entry in entries):
        warnings.warn("no parameter gets Muon; optimizer.summary() says why", stacklevel=3)
    return tuple(entries)


def _route(param: Parameter, muon_filter: Any, mark: bool | None) -> tuple[str, str]:
    if MAX_LOGITS in param.name:
        return "none", "a statistic"
    if mark is not None:
        muon, reason = mark, "its group's use_muon"
    elif muon_filter is not None:
        muon, reason = muon_filter(param), "the model's filter"
    else:
        muon, reason = default_route(param)
    return "muon" if muon else "adam", reason


def _split(
    param: Parameter, layout: ShardLayout, model: Any, functions: Any, native: bool
) -> tuple[Any, Any, splits.Pieces]:
    shape = matrix_shape(layout)
    if functions is None:
        return splits.keep_whole, splits.only_piece, splits.Pieces((shape,), None)
    split, merge = functions
    if layout.sharded and layout.whole_matrices:
        whole = layout.whole_shape
        found = splits.probe(param.name, whole, split, merge, trace=False)
        if any(len(piece) != 3 or piece[0] % layout.shards for piece in found.shapes):
            raise ValueError(
                f"{param.name}: the pieces {found.shapes} cannot be shared among {layout.shards} "
                "ranks as whole experts"
            )
        if shapes_are_global():
            return split, merge, found
        if not hasattr(model, "holds_experts"):
            experts = splits.SomeExperts(split, merge, layout.shards)
            split, merge = experts.split, experts.merge
    trace = native and not layout.sharded
    return split, merge, splits.probe(param.name, shape, split, merge, trace=trace)


def _pieces(found: splits.Pieces, rms: float, piece_scale: str, unsplit: bool) -> tuple[Piece, ...]:
    batches = [batch_shape(shape) for shape in found.shapes]
    pieces = []
    for index, (shape, batch) in enumerate(zip(found.shapes, batches)):
        scale = rms * math.sqrt(max((batches[-1] if piece_scale == "last" else batch)[1:]))
        runs = None if found.places is None else _runs(found.places[index].reshape(batch))
        if unsplit:
            count, rows, columns = batch
            runs = tuple(((n * rows * columns, rows, columns),) for n in range(count))
        pieces.append(Piece(shape, batch, scale, runs))
    return tuple(pieces)


def _runs(places: np.ndarray) -> tuple[tuple[Run, ...], ...] | None:
    """Each matrix as runs of rows, or None if some row is not contiguous in the parameter."""
    if not (np.diff(places, axis=2) == 1).all():
        return None
    width, matrices = places.shape[2], []
    for starts in places[:, :, 0].astype(np.int64).tolist():
        runs: list[Run] = []
        for start in starts:
            offset, count, stride = runs[-1] if runs else (0, 0, width)
            if count == 1 and start > offset:
                runs[-1] = offset, 2, start - offset
            elif count and start == offset + count * stride:
                runs[-1] = offset, count + 1, stride
            else:
                runs.append((start, 1, width))
        matrices.append(tuple(runs))
    return tuple(matrices)
