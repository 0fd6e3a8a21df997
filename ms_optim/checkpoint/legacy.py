"""What format 1 stored in another way, or not at all."""

import warnings
from collections.abc import Collection, Mapping

import mindspore as ms
from mindspore import Tensor, nn

from .layout import Item
from .reading import Saved

RATES = "rate/"
SCALE = "step/train_step.loss_scale"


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


def rates(saved: Saved) -> dict[str, float]:
    """The constant rates as they last were, by their Parameters' names."""
    return {
        key.removeprefix(RATES): float(saved.read(key, Item(Tensor(0, ms.float32))))
        for key in saved.tensors
        if key.startswith(RATES)
    }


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
