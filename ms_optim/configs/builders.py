"""Optimizers, schedules and memory settings from the sections of a config."""

import inspect
from collections.abc import Sequence
from typing import Any

from mindspore import Parameter, nn

from .. import optimizers, schedules
from ..model.routing import default_route
from ..offload import Offload
from ..swap import SwapConfig
from .reading import Section

_COMMON = ("lr", "betas", "eps", "weight_decay", "backend")
_ADAM = ("adam_w_mode", "bias_correction", "amsgrad", "maximize")
_MUON = (
    *("momentum", "nesterov", "matched_adamw_rms", "ns_steps", "ns_coefficients", "neuron_beta"),
    *("cautious_decay", "precision", "piece_scale", "qk_clip_threshold", "muon_lr", "adam_lr"),
    *("adamw_betas", "adamw_eps", "adam_w_mode"),
)
OPTIMIZER_KEYS = {
    "Adam": (*_COMMON, *_ADAM),
    "AdamW": (*_COMMON, *_ADAM),
    "Lamb": (*_COMMON, "bias_correction", "eps_inside_sqrt", "max_coeff", "min_coeff", "amsgrad"),
    "Muon": (*_COMMON, *_MUON),
}
_IDLE = ("torch_adam", "fused", "foreach", "set_grad_none", "fp32_optimizer_states", "ns_method")


def base_rate(kind: str, params: Section) -> float:
    """The optimizer's rate before any schedule."""
    return params.number("muon_lr", params.number("lr", 0.02 if kind == "Muon" else 1e-3))


def optimizer(
    kind: str,
    params: Section,
    weights: Sequence[Parameter],
    *,
    schedule: nn.Cell | None = None,
    offload: Offload | None = None,
    model: Any = None,
) -> nn.Optimizer:
    """One of ours, from DeepSpeed's names for its options, and with DeepSpeed's defaults."""
    params.allow((*OPTIMIZER_KEYS[kind], "max_grad_norm"), _IDLE)
    if params.number("max_grad_norm", 0):
        raise ValueError(f"{params.name('max_grad_norm')} is not supported; use gradient_clipping")
    options = params.keywords(set(OPTIMIZER_KEYS[kind]) - {"lr", "muon_lr", "adam_lr"})
    rate = base_rate(kind, params)
    options.update(learning_rate=rate if schedule is None else schedule, offload=offload)
    if model is not None and kind != "Muon":
        raise ValueError(f"a model describes a network to Muon, but the optimizer is {kind}")
    if kind == "Muon":
        return _muon(params, weights, options, model)
    if kind == "Lamb" and options.pop("amsgrad", False):
        raise ValueError(f"{params.name('amsgrad')}: Lamb has no AMSGrad form")
    if kind == "AdamW":
        if not options.pop("adam_w_mode", True):
            params.warn("adam_w_mode", "AdamW always decouples its decay")
        if options.get("bias_correction", True) is True:
            options.pop("bias_correction", None)
        else:
            kind = "Adam"
    if params.flag("torch_adam") and kind != "Lamb" and options.get("adam_w_mode", True):
        options.setdefault("weight_decay", 0.01)  # the default of PyTorch's AdamW
    with params.blamed():
        return getattr(optimizers, kind)(weights, **options)


def _muon(
    params: Section, weights: Sequence[Any], options: dict[str, Any], model: Any
) -> nn.Optimizer:
    if not options.pop("adam_w_mode", True):
        raise ValueError(f"{params.name('adam_w_mode')}: Muon's other parameters always get AdamW")
    for key, default in (("betas", (0.9, 0.95)), ("eps", 1e-10)):
        if key in options and f"adamw_{key}" in options:
            raise ValueError(f"{params.name(key)} and adamw_{key} are the same option; give one")
        options.setdefault(f"adamw_{key}", options.pop(key, default))
    options.setdefault("weight_decay", 0.0)
    rate = base_rate("Muon", params)
    other = params.number("adam_lr", params.number("lr", rate))
    if other != rate:
        if isinstance(options["learning_rate"], nn.Cell):
            raise ValueError(f"{params.path}: muon_lr and adam_lr cannot differ under a scheduler")
        is_muon = model.get_muon_filter() if model is not None else lambda p: default_route(p)[0]
        weights = [
            {"params": [weight for weight in weights if is_muon(weight)]},
            {"params": [weight for weight in weights if not is_muon(weight)], "lr": other},
            {"order_params": weights},
        ]
    with params.blamed():
        return optimizers.Muon(weights, model=model, **options)


def schedule(kind: str, params: Section, rate: float) -> nn.Cell:
    """A schedule. `rate` is the optimizer's, which some of them start from."""
    factory = getattr(schedules, kind)
    accepted = inspect.signature(factory.__init__).parameters
    known = [name for name in accepted if name != "self"]
    params.allow((*known, "last_batch_iteration"))
    if params.get("last_batch_iteration", -1) != -1:
        raise ValueError(f"{params.name('last_batch_iteration')} must be -1; resume by checkpoint")
    derived = {"warmup_max_lr"} if params.is_auto("warmup_max_lr") else set()
    options = params.keywords(set(known) - derived)
    if "lr" in known:
        options.setdefault("lr", rate)
    if derived or kind == "WarmupLR":
        options.setdefault("warmup_max_lr", rate)
    for name in known:
        if accepted[name].default is inspect.Parameter.empty and name not in options:
            raise ValueError(f"{params.name(name)} is missing, and {kind} needs it")
    with params.blamed():
        return factory(**options)


def offload(section: Section) -> Offload:
    """From the keys `budget` and `directory`."""
    section.allow(("budget", "directory"))
    with section.blamed():
        return Offload(section.get("budget", "all"), section.text("directory"))


def swap(section: Section, network: nn.Cell) -> tuple[list[nn.Cell], SwapConfig]:
    """The list of Cells that the key `blocks` names, and the settings."""
    numbers = ("warmup_step", "stable_step", "target_memory", "reduction_memory")
    section.allow(("blocks", "directory", *numbers))
    cells = {name: cell for name, cell in network.cells_and_names() if name}
    lists = [
        name for name, cell in cells.items() if isinstance(cell, nn.CellList | nn.SequentialCell)
    ]
    if not lists:
        raise ValueError(f"{section.name('blocks')}: the network has no CellList or SequentialCell")
    name = section.choice("blocks", lists, lists[0] if len(lists) == 1 else None)
    with section.blamed():
        config = SwapConfig(**section.keywords(numbers), directory=section.text("directory"))
    return list(cells[name]), config
