"""Adam, with decoupled or L2 weight decay."""

import math
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from .. import checks
from ..engine import arguments
from ..engine.optimizer import PlannedOptimizer
from ..offload import Offload


class MomentRule(nn.Cell):
    """What Adam and Lamb share: two running means, and the correction of their start at zero."""

    def __init__(self, betas: Any, eps: float, bias_correction: bool, prefix: str = "") -> None:
        super().__init__()
        self.beta1, self.beta2 = arguments.betas(f"{prefix}betas", betas)
        self.eps = checks.number(f"{prefix}eps", eps, positive=True)
        self.bias_correction = checks.flag("bias_correction", bias_correction)
        self.moments: dict[str, tuple[str, ...]] = {
            "adam_m": ("adam", "lamb"),
            "adam_v": ("adam", "lamb"),
        }
        self.decoupled, self.amsgrad, self.maximize = True, False, False
        self.eps_inside_sqrt, self.min_coeff, self.max_coeff = False, 0.0, 0.0

    def advance(self, g: Tensor, m: Parameter, v: Parameter, beta1: Any) -> tuple[Tensor, Tensor]:
        mean = beta1 * m + (1 - beta1) * g
        square = self.beta2 * v + (1 - self.beta2) * (g * g)
        ops.assign(m, mean)
        ops.assign(v, square)
        return mean, square

    def correction(self, beta: Any, step: Tensor) -> Any:
        """1 − βᵗ. Taken plainly in float32, it would be off by 1e-5 for β = 0.999."""
        if not self.bias_correction:
            return ops.ones_like(step)
        return -ops.expm1(step * (ops.log(beta) if isinstance(beta, Tensor) else _log(beta)))

    def words(self, beta1_at: int) -> tuple[Any, ...]:
        """The settings as the native kernel reads them."""
        return (
            *((beta1_at, self.beta1), self.beta2, self.eps),
            *(self.decoupled, self.bias_correction, self.amsgrad, self.maximize),
            *(self.eps_inside_sqrt, self.min_coeff, self.max_coeff),
        )


@ops.constexpr
def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


class AdamRule(MomentRule):
    """Adam for one parameter. It returns the new weight."""

    def with_options(self, decoupled: bool, amsgrad: bool, maximize: bool) -> "AdamRule":
        self.decoupled = checks.flag("adam_w_mode", decoupled)
        self.amsgrad = checks.flag("amsgrad", amsgrad)
        self.maximize = checks.flag("maximize", maximize)
        if amsgrad:
            self.moments["adam_max_v"] = ("adam",)
        return self

    def construct(
        self, p: Tensor, g: Tensor, state: Any, lr: Any, wd: Any, beta1: Any, c1: Any, c2: Any
    ) -> Tensor:
        if self.maximize:
            g = -g
        if not self.decoupled:
            g = g + wd * p
        m, v = self.advance(g, state[0], state[1], beta1)
        if self.amsgrad:
            v = ops.maximum(state[2], v)
            ops.assign(state[2], v)
        update = (m / c1) / (ops.sqrt(v / c2) + self.eps)
        return p - lr * (update + wd * p if self.decoupled else update)


class Adam(PlannedOptimizer):
    """Adam (Kingma and Ba), with either kind of weight decay.

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p − lr·(m/(1 − β₁ᵗ)) / (√(v/(1 − β₂ᵗ)) + eps) − lr·wd·p

    Args:
        params: Parameters, or groups with the keys `params`, `lr` and `weight_decay`.
        learning_rate: A number, a list with one rate per step, or a `LearningRateSchedule`.
        adam_w_mode: Decoupled decay, as above. Without it, wd·p is added to g instead.
        bias_correction: Whether to divide by 1 − βᵗ.
        amsgrad: Divide by the largest v so far.
        maximize: Climb the gradient.
        backend: "auto", "native" or "graph".
        offload: An `Offload`, to keep the moments in a file.

    Attributes:
        exp_avg: Each parameter's m.
        exp_avg_sq: Each parameter's v.
        max_exp_avg_sq: Each parameter's largest v with `amsgrad`, and otherwise its v.
    """

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Any = 0.0,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        backend: str = "auto",
        offload: Offload | None = None,
    ) -> None:
        rule = AdamRule(betas, eps, bias_correction).with_options(adam_w_mode, amsgrad, maximize)
        super().__init__(params, learning_rate, weight_decay, backend, offload)
        moments = self._build(self._elementwise("adam"), rule)
        self.exp_avg, self.exp_avg_sq = moments["adam_m"], moments["adam_v"]
        self.max_exp_avg_sq = moments.get("adam_max_v", self.exp_avg_sq)
        self.amsgrad, self.maximize = amsgrad, maximize
