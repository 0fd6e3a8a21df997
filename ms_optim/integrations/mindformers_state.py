"""Loading optimizer state that any of MindFormers' optimizers saved."""

import os
from collections.abc import Mapping
from typing import Any

import mindspore as ms
from mindspore import Tensor

from ..engine.optimizer import Optimizer
from ..optimizers.adamw import FUSED_PREFIXES
from ..tensors import overwrite, widen

_OTHER_PREFIX = {**FUSED_PREFIXES, **{fused: plain for plain, fused in FUSED_PREFIXES.items()}}


def load_state(optimizer: Optimizer, state: Any) -> None:
    """Load moments and the step count, after checking all of them.

    Unlike `ms.load_param_into_net`, it converts between the plain and the fused AdamW, and changes
    nothing if some state is missing or has another shape. It does not load weights.

    Args:
        state: Tensors by name, or the path of a .ckpt or .safetensors file.
    """
    if isinstance(state, str | os.PathLike):
        path = os.fspath(state)
        kind = "safetensors" if path.endswith(".safetensors") else "ckpt"
        state = ms.load_checkpoint(path, format=kind)
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict of Tensors or a path, but got {type(state).__name__}"
        )
    found, fused = [], False
    for target in (slot.parameter for slot in optimizer.state_slots()):
        prefix, _, rest = target.name.partition(".")
        names = target.name, f"{_OTHER_PREFIX.get(prefix, prefix)}.{rest}"
        name = next((name for name in names if name in state), None)
        if name is None and prefix == "master":  # MindFormers has none; the weights stand in
            continue
        if name is None:
            what = "NorMuon's state " if prefix == "neuron_v" else ""
            raise ValueError(f"the saved state lacks {what}{target.name}")
        if tuple(state[name].shape) != tuple(target.shape):
            raise ValueError(f"{name}: the saved shape {state[name].shape} is not {target.shape}")
        fused |= name.startswith("exp_avg")
        found.append((target, state[name]))
    if "global_step" not in state or state["global_step"].size != 1:
        raise ValueError("the saved state lacks global_step, as one number")
    updates = int(state["global_step"].asnumpy().item()) + fused
    for target, saved in found:
        overwrite(target, Tensor(widen(saved).asnumpy().copy()))
    overwrite(optimizer.global_step, Tensor([updates + optimizer.first_step], ms.int32))
    optimizer.state_was_replaced()
