"""What format 1 stored in another way, or not at all."""

import math
import warnings
from collections.abc import Collection, Mapping

import mindspore as ms
from mindspore import Tensor, nn

from ..engine.adapter import Adapter
from ..engine.hyperparameters.groups import Group
from ..engine.hyperparameters.rates import Rates, lead_group, listing
from ..engine.hyperparameters.table import set_variable
from .layout import Item
from .reading import Saved

RATES = "rate/"
SCALE = "step/train_step.loss_scale"
_TINY = 1e-30  # lets rates of 0 be compared by their logarithms
_SAME = 1e-4


def buffer_items(network: nn.Cell, parameters: int) -> dict[str, Item]:
    """It numbered the buffers, after the parameters."""
    cells = (cell for _, cell in network.cells_and_names())
    named = (pair for c in cells for pair in c.named_buffers(recurse=False, remove_duplicate=False))
    return {
        f"model/buffer.{number}.{name}": Item(buffer, own=True)
        for number, (name, buffer) in enumerate(named, parameters)
    }


def rules(saved: Saved, names: Collection[str]) -> Mapping[str, str]:
    """It names only the optimizer's class. Which state a parameter has tells the rest."""
    kind = saved.facts["optimizer"]
    if kind.startswith("nn."):
        return {}
    state = {key.partition("/")[2] for key in saved.tensors if key.startswith("optimizer/")}
    found = dict.fromkeys(names, "AdamW" if kind == "Muon" else kind)
    for slot, rule in ("muon_m", "Muon"), ("neuron_v", "NorMuon"):
        found |= {name: rule for name in names if f"{slot}.{name}" in state}
    with_state = {name.partition(".")[2] for name in state}
    return {name: rule for name, rule in found.items() if name in with_state}


def restore_rates(saved: Saved, optimizer: Adapter) -> None:
    """It has the constant rates as they last were, by their Parameters' names."""
    number, rates = Item(Tensor(0, ms.float32)), optimizer.rates
    constants = {
        key.removeprefix(RATES): float(saved.read(key, number))
        for key in saved.tensors
        if key.startswith(RATES)
    }
    _warn_of_momenta(optimizer)
    go_on_at(rates, constants, int(saved.read_whole("step/train_step.position")))
    if (key := "step/train_step.learning_rate") in saved.tensors:
        set_variable(rates.table.used[rates.places[0]], float(saved.read(key, number, "first")))


def go_on_at(rates: Rates, saved: Mapping[str, float], position: int) -> None:
    """Take the saved run's rates, but for those that were set between building and loading.

    The format does not say how the run was set up, so a rate that the run changed looks like one
    that the user has changed since.

    Args:
        position: Where the saved run read its separate schedule.
    """
    groups, has_run = rates.groups.values(), any(rates.used.values())
    if not saved or any(group.source.scheduled for group in groups):
        return
    untouched = [g for g in groups if has_run or (g.constant, g.factor) == (g.built_with, 1)]
    ours = {group.source.value.name: group.constant for group in groups}
    as_built = sorted(ours.values()) == sorted(saved.values())
    if any(group.following for group in groups):
        factor = _factor_on_schedule(groups, saved, position, as_built)
        for group in untouched:
            group.set_factor(factor)
        return
    if as_built:
        return
    # Other groups, or a separate schedule that is now gone, show that the user has changed theirs.
    if ours.keys() == saved.keys() and position == 0 and any(saved.values()):
        for group in untouched:
            group.set_constant(saved[group.source.value.name])
            group.set_factor(1.0)
    _warn(saved, {group.name: group.unchanged_rate() * group.factor for group in groups})


def loss_scale(saved: Saved, static: float | None) -> float:
    """The scale of its sums, which it has only if that was dynamic.

    Args:
        static: The loading step's scale, unless that is dynamic.
    """
    if SCALE in saved.tensors:
        return float(saved.read_whole(SCALE))
    if static is not None:
        return static
    warnings.warn(
        f"{saved} holds gradients under a static loss scale that its old format does not "
        "record; it is taken to be 1, and if it was not, call discard_micro_batches()",
        stacklevel=2,
    )
    return 1.0


def _factor_on_schedule(
    groups: Collection[Group], saved: Mapping[str, float], position: int, as_built: bool
) -> float:
    """What makes a separate schedule stand for the group that it stood for in the saved run."""
    schedule, ratio = lead_group(groups).driver
    ratios = {group.source: group.driver[1] for group in groups}.values()
    pairs = list(zip(sorted(ratios), sorted(saved.values())))
    # The latest update came before the position moved, unless it counts epochs.
    latest, now = (schedule.at(Tensor(max(at, 0), ms.int32)) for at in (position - 1, position))

    def distance(factor: float) -> float:
        return min(
            max(abs(math.log((value * own * factor + _TINY) / (old + _TINY))) for own, old in pairs)
            for value in (latest, now)
        )

    former = 1 / ratio if ratio else 1.0
    if distance(former) > _SAME and as_built and position == 0:  # the schedule is new
        return 1.0
    # It may have been given another group's peak since.
    factor = former if distance(former) <= _SAME else min((1.0, former), key=distance)
    if distance(factor) > _SAME or len(ratios) != len(saved):
        _warn(saved, {g.name: now * g.driver[1] * g.scale * factor for g in groups})
    return factor


def _warn(saved: Mapping[str, float], rates: Mapping[str, float]) -> None:
    warnings.warn(
        f"the checkpoint has the rates {listing(saved)}, and the optimizer was set up for others; "
        f"its old format does not say which are meant, so training goes on at {listing(rates)}; "
        "set step.rates to choose",
        stacklevel=2,
    )


def _warn_of_momenta(optimizer: Adapter) -> None:
    """The runs that wrote it cycled every group's momentum with the first cycle."""
    entries = () if optimizer.is_stock else optimizer.cell.entries
    cycling = (e for e in entries if e.cycles and e.rule is not None and e.group_rule.momentum)
    cycles = {entry.name: entry.group_rule.cycle for entry in cycling}
    first = next((cycle for cycle in cycles.values() if cycle is not None), None)
    others = [name for name, cycle in cycles.items() if cycle is not first]
    if first is not None and others:
        warnings.warn(
            f"the saved run cycled the momentum of every group, but that of {others[0]} no "
            "longer follows the cycle, since its group has an lr of its own; to go on as "
            "before, call optimizer.cycle_momentum(one_cycle.momentum_schedule) before the "
            "step is built",
            stacklevel=2,
        )
