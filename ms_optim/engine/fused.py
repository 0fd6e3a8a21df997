"""Carrying AdamW out in MindSpore's fused kernel, on an Ascend."""

from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, ops

from .. import aclnn
from ..native.plan import has_kernel
from .plan import Entry
from .state import State

_ADAMW = ops.auto_generate.AdamW()


def is_fused(entry: Entry, state: State) -> bool:
    """Whether the kernel is asked for, does just what the rule does, and has float32 to work on."""
    tensors = state.masters[entry.index], *state.moments[entry.index]
    return (
        getattr(entry.rule, "fused", False)
        and aclnn.on_ascend()
        and has_kernel(entry.rule)
        and entry.rule.bias_correction
        and all(tensor.dtype == ms.float32 for tensor in tensors)
    )


def update(
    rule: Any, p: Parameter, g: Tensor, state: Any, lr: Tensor, wd: Tensor, step: Tensor
) -> Tensor:
    """Graph code: update `p` and `state` in place, and give `p`."""
    done = (step - 1).astype(ms.int64).reshape(1)  # the kernel counts this update itself
    settings = float(lr), float(rule.betas[0]), rule.betas[1], float(wd), rule.eps
    moments = state[0], state[1], state[-1]
    return _ADAMW(p, *moments, g, done, *settings, rule.amsgrad, rule.maximize)[0]
