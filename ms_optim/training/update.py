"""The second half of a step: reduce, unscale, test, clip, and update or skip."""

from collections.abc import Sequence

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from ..native.kernel import choose_backend
from ..offload.moments import InFile
from ..parallel import ShardLayout
from ..tensors import widen
from .buffers import Buffers
from .loss_scale import Scaler
from .norm import GlobalNorm
from .rate import Rate
from .replicas import Average


class Update(nn.Cell):
    """Takes the sum of `micro_batches` scaled gradients, and returns whether it was finite."""

    def __init__(
        self,
        optimizer: nn.Optimizer,
        layouts: Sequence[ShardLayout],
        scaler: Scaler,
        rate: Rate,
        buffers: Buffers,
        *,
        micro_batches: int,
        clip_norm: float | None,
        norm_type: float,
    ) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.scaler, self.rate, self.running = optimizer, scaler, rate, buffers
        self.micro_batches, self.clip_norm = micro_batches, clip_norm
        self.rescales = scaler.active or micro_batches > 1 or clip_norm is not None
        replicated = any(len(layout.replicas) > 1 for layout in layouts)
        self.average = Average(layouts) if replicated else None
        native = choose_backend(getattr(optimizer, "backend", "auto")) == "native"
        self.two_norm = GlobalNorm(layouts, 2, native)
        self.other_norm = None if norm_type == 2 else GlobalNorm(layouts, norm_type, native)
        # A stock optimizer has no float32 masters, and wants each gradient in its weight's type.
        self.narrows = not hasattr(optimizer, "state_slots")
        self.grad_norm = Parameter(Tensor(0, ms.float32), "train_step.grad_norm", False)
        self.skipped = Parameter(Tensor(0, ms.int32), "train_step.skipped", False)
        # A Parameter that only a branch uses keeps its old memory in the graph after `set_data`.
        used = (*optimizer.parameters, *optimizer.get_parameters(), *buffers.live)
        self.__dict__["in_branches"] = tuple(
            {id(param): param for param in used if not isinstance(param, InFile)}.values()
        )

    def construct(self, grads: tuple[Tensor, ...]) -> Tensor:
        grads = ops.HyperMap()(widen, grads)
        if self.average is not None:
            grads = self.average(grads)
        norm = self.two_norm(grads)
        finite = ops.isfinite(norm)
        if self.other_norm is not None:
            norm = ops.select(finite, self.other_norm(ops.depend(grads, norm)), norm)
        # One factor unscales, averages and clips, so the gradients are gone through only once.
        factor = 1 / (self.scaler.scale * self.micro_batches)
        if self.rescales:
            norm = norm * factor
        if self.clip_norm is not None:
            factor = factor * ops.minimum(self.clip_norm / (norm + 1e-6), 1.0)
        ops.assign(self.grad_norm, ops.depend(norm, self.in_branches))
        self.rate()
        if finite:
            if self.rescales:
                grads = ops.HyperMap()(ops.partial(ops.mul, factor), grads)
            if self.narrows:
                grads = ops.HyperMap()(_narrow, grads, self.optimizer.parameters)
            self.optimizer(grads)
            self.rate.advance()
        else:
            self.running.restore()
            ops.assign(self.skipped, self.skipped + 1)
        if self.scaler.dynamic:
            self.scaler(finite)
        return finite


def _narrow(grad: Tensor, weight: Parameter) -> Tensor:
    return grad if weight.dtype == ms.float32 else grad.astype(weight.dtype)
