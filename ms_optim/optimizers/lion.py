"""Lion."""

from typing import Any

from mindspore import Tensor, ops
from typing_extensions import Unpack

from .._mindspore import aclnn
from ..engine import arguments
from ..engine.optimizer import Optimizer, Options
from ..engine.rule import Rule, Tensors


class LionRule(Rule):
    """The sign of a blend of the gradient and its running mean."""

    hyperparameters = ("betas",)
    slots = ("lion_m",)
    stackable = True

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        self.betas = arguments.betas("betas", betas)

    def update(
        self, p: Tensor, g: Tensor, state: Tensors, lr: Tensor, wd: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensors]:
        (m,), (beta1, beta2) = state, self.betas
        p = p * (1 - lr * wd) - lr * ops.sign(aclnn.blend(beta1, m, g))
        return p, (aclnn.blend(beta2, m, g),)


class Lion(Optimizer):
    """Lion (Chen et al.).

        p ← p·(1 − lr·wd) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    The `options` are `Optimizer`'s.
    """

    @arguments.shows_keywords(Optimizer.__init__)
    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: Any = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, LionRule(betas), learning_rate, weight_decay, **options)
