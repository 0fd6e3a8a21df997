"""The features of a running MindFormers job that would leave an optimizer's state behind."""

import sys
import warnings
from typing import Any

from ...engine.optimizer import Optimizer
from ...parallel import world_size
from .config import MODEL, get

# Relocation moves the first two by name. A master follows its weight at the next update.
_RELOCATED = ("adam_m", "adam_v", "master")


def check_state_follows(optimizer: Optimizer) -> None:
    """Refuse or warn, if this process runs a job on several ranks."""
    context = sys.modules.get("mindformers.core.context.build_context")
    if context is None or not context.Context.is_exists() or world_size() == 1:
        return
    job = context.Context().config
    state = [slot.parameter for slot in optimizer.state_slots()]
    if not job.get("use_legacy_format", True) or job.get("checkpoint"):
        _check_resumable(state, {weight.name: weight.shape for weight in optimizer.parameters})
    if get(job, f"{MODEL}.enable_expert_relocation"):
        of_experts = {s.name.partition(".")[0] for s in state if "mlp.experts.weight" in s.name}
        if behind := sorted(of_experts.difference(_RELOCATED)):
            warnings.warn(
                "enable_expert_relocation moves only adam_m and adam_v with an expert, so "
                f"{' and '.join(behind)} would stay behind and update another expert; turn it "
                "off, or use AdamW without use_fused or amsgrad",
                stacklevel=3,
            )


def _check_resumable(state: list[Any], shapes: dict[str, tuple[int, ...]]) -> None:
    """The new format loads what has a shard strategy, and state has one as a parameter's clone."""
    for own in state:
        if own.shape != shapes[own.name.partition(".")[2]]:
            raise ValueError(
                f"{own.name} would not be resumed: MindFormers' new checkpoint format loads only "
                "state of its parameter's shape. Set use_legacy_format: True and no checkpoint "
                "section, or do without neuron_beta"
            )
