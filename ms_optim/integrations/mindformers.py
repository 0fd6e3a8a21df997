"""Our optimizers in MindFormers' registry. docs/mindformers.md is the guide."""

import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import checks, optimizers
from ..configs import builders
from ..configs.reading import Section, typed
from ..offload import Offload
from .mindformers_state import load_state

__all__ = ["REGISTER_PATH", "AdamW", "Muon", "load_state", "register"]

# The folder for MindFormers' REGISTER_PATH; it also holds an example config.
REGISTER_PATH = str(Path(__file__).with_name("register"))


class Muon(optimizers.Muon):
    """`ms_optim.Muon` from a YAML's keys. By default it rounds and scales as MindFormers does."""

    def __init__(self, params: Any, *args: Any, swap: Any = False, **keys: Any) -> None:
        kinds = optimizers.Optimizer, optimizers.Muon
        known = {key for kind in kinds for key in inspect.signature(kind.__init__).parameters}
        for key in [key for key in keys if key not in known]:
            del keys[key]
            warnings.warn(
                f"optimizer.{key} is ignored, as in MindFormers: Muon has no such option"
                f"{checks.nearest(key, known)}",
                stacklevel=2,
            )
        options = {"precision": "mindformers", "piece_scale": "last", **_from_yaml(keys)}
        if checks.flag("swap", typed(swap)):
            options.setdefault("offload", Offload("all"))
        super().__init__(params, *args, **options)


class AdamW(optimizers.AdamW):
    """`ms_optim.AdamW` from a YAML's keys."""

    schedule_lag = 1  # with use_fused, MindFormers reads its schedules one update late

    def __init__(self, params: Any, *args: Any, **keys: Any) -> None:
        super().__init__(params, *args, **_from_yaml(keys))

    @staticmethod
    def get_actual_adamw_cls(use_fused: Any) -> type["AdamW"]:
        """`build_optim` takes `use_fused` out of the config, and asks this for the class."""
        return FusedAdamW if checks.flag("use_fused", typed(use_fused)) else AdamW


class FusedAdamW(AdamW):
    """`AdamW` with `use_fused`."""

    def __init__(self, params: Any, *args: Any, **keys: Any) -> None:
        super().__init__(params, *args, **{"use_fused": True, **keys})


def register() -> None:
    """Make the registry's `Muon` and `AdamW` ours."""
    from mindformers.tools.register import MindFormerModuleType, MindFormerRegister

    for optimizer in (Muon, AdamW):
        MindFormerRegister.register_cls(optimizer, MindFormerModuleType.OPTIMIZER)


def _from_yaml(keys: Mapping[str, Any]) -> dict[str, Any]:
    # YAML reads 1e-8 as a string.
    options = {key: value if key == "offload" else typed(value) for key, value in keys.items()}
    offload = options.pop("offload", None)
    if isinstance(offload, Mapping):
        options["offload"] = builders.offload(Section(offload, "optimizer.offload"))
    elif offload is not None:
        options["offload"] = offload if isinstance(offload, Offload) else Offload(typed(offload))
    return options
