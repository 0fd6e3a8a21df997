"""Muon."""

import math
import warnings
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from .. import checks
from ..engine.optimizer import PlannedOptimizer
from ..model.protocol import MuonModel, check_model
from ..native import words
from ..newton_schulz import coefficients
from ..newton_schulz.batches import choose_precision
from ..newton_schulz.iteration import divide, total
from ..offload import Offload
from .adam import AdamRule
from .muon_plan import plan_muon
from .qk_clip import QKClip

_DEFAULT_THRESHOLD = 100


class MuonRule(nn.Cell):
    """Muon for one parameter: `direction`, then Newton–Schulz, `even_out` and `apply_update`."""

    def __init__(
        self,
        momentum: float,
        nesterov: bool,
        triples: tuple[coefficients.Triple, ...],
        precision: str,
        neuron_beta: float | None,
        cautious_decay: bool,
    ) -> None:
        super().__init__()
        self.momentum = checks.fraction("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)
        self.triples, self.precision = triples, precision
        if neuron_beta is not None:
            neuron_beta = checks.fraction("neuron_beta", neuron_beta)
        self.neuron_beta = neuron_beta
        self.cautious_decay = checks.flag("cautious_decay", cautious_decay)

    def direction(self, momentum: Any, g: Tensor, m: Parameter) -> Tensor:
        mean = momentum * m + g
        ops.assign(m, mean)
        return g + momentum * mean if self.nesterov else mean

    def even_out(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """NorMuon, on a batch of matrices and their rows' running mean squares."""
        squares = ops.ReduceMean(True)(x * x, 2)
        v = v + (1 - self.neuron_beta) * (squares - v)  # type: ignore[operator]
        factors = divide(ops.ones_like(v), ops.sqrt(v))
        restore = ops.sqrt(divide(total(squares), total(squares * factors * factors)))
        return x * (factors * restore), v

    def apply_update(self, p: Tensor, x: Tensor, lr: Tensor, wd: Tensor) -> Tensor:
        decay = lr * wd
        if self.cautious_decay:
            decay = decay * (ops.sign(x) * ops.sign(p) >= 0).astype(ms.float32)
        return p * (1 - decay) - lr * x

    def words(self, momentum_at: int) -> tuple[Any, ...]:
        """The settings as the native kernel reads them."""
        steps = coefficients.with_restarts(self.triples, self.precision)
        return (
            *((momentum_at, self.momentum), self.nesterov, self.cautious_decay),
            -1.0 if self.neuron_beta is None else self.neuron_beta,
            words.iteration(self.precision, steps),
        )


class Muon(PlannedOptimizer):
    """Muon (Keller Jordan et al.) for matrices, and AdamW for the other parameters.

        m ← μ·m + g,  and u = g + μ·m with Nesterov, else m
        X = NewtonSchulz(piece) · matched_adamw_rms · √max(rows, columns), for each piece of u
        p ← p·(1 − lr·wd) − lr·X

    >>> optimizer = Muon(network.trainable_params(), learning_rate=0.02)
    >>> train = nn.TrainOneStepCell(network, optimizer)

    Args:
        params: Parameters, or groups with the keys `params`, `lr`, `weight_decay` and `use_muon`.
        learning_rate: A number, a list with one rate per step, or a `LearningRateSchedule`.
        ns_steps: The number of Newton–Schulz steps. None is the coefficient set's own.
        qk_clip_threshold: The attention logit above which `model` clips a head. None for no clip.
        model: A `MuonModel`, which routes, splits, shards and clips. Without one, parameters of
            two or more dimensions get Muon, except embeddings and the output head.
        precision: Of the iteration: "float32" (the default on CPU), "bfloat16" or "mindformers".
        backend: "auto", "native" or "graph".
        piece_scale: Scale each piece by its "own" shape, or by the "last" piece's.
        ns_coefficients: "jordan", "you", "polar_express", "deepseek_v4", or a list of (a, b, c).
        neuron_beta: Turns NorMuon on, with this factor for the rows' running mean squares.
        cautious_decay: Decay only the entries where X and p do not differ in sign.
        offload: An `Offload`, to keep the moments in a file.

    Attributes:
        muon_m: Each parameter's m, or a placeholder of shape [1] where it gets AdamW.
        moments1: The same for AdamW's first moment.
        moments2: The same for its second.
        owners: In a sharded run, the rank that orthogonalises each Muon parameter, by name.
    """

    _takes_use_muon = True

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 2e-2,
        weight_decay: Any = 0.1,
        matched_adamw_rms: float = 0.2,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int | None = None,
        adamw_betas: tuple[float, float] = (0.95, 0.95),
        adamw_eps: float = 1e-8,
        qk_clip_threshold: float | None = _DEFAULT_THRESHOLD,
        model: MuonModel | None = None,
        *,
        precision: str | None = None,
        backend: str = "auto",
        piece_scale: str = "own",
        ns_coefficients: Any = "jordan",
        neuron_beta: float | None = None,
        cautious_decay: bool = False,
        offload: Offload | None = None,
    ) -> None:
        triples, precision = (
            coefficients.resolve(ns_coefficients, ns_steps),
            choose_precision(precision),
        )
        muon = MuonRule(momentum, nesterov, triples, precision, neuron_beta, cautious_decay)
        adam = AdamRule(adamw_betas, adamw_eps, True, "adamw_")
        rms = checks.number("matched_adamw_rms", matched_adamw_rms, positive=True)
        checks.choice("piece_scale", piece_scale, ("own", "last"))
        _check_clip(qk_clip_threshold, model)
        super().__init__(params, learning_rate, weight_decay, backend, offload)
        self.precision, self.piece_scale, self.ns_steps = precision, piece_scale, len(triples)
        options = {"rms": rms, "piece_scale": piece_scale, "native": self.backend == "native"}
        entries = plan_muon(self._parameters, model, self._marked, **options)  # type: ignore[arg-type]
        moments = self._build(entries, adam, muon)
        self.muon_m = moments["muon_m"]
        self.moments1, self.moments2 = moments["adam_m"], moments["adam_v"]
        self.use_muon = tuple(entry.rule == "muon" for entry in entries)
        self.__dict__["model"] = model  # not as a child Cell, whose parameters would count as state
        self.clip = None
        if model is not None and qk_clip_threshold is not None:
            self.clip = QKClip(model, self._parameters, self.masters, float(qk_clip_threshold))

    def finish(self, done: Tensor) -> Tensor:
        return done if self.clip is None else self.clip(done)

    def _needs_no_graph(self) -> bool:
        return self.clip is None and super()._needs_no_graph()

    @property
    def owners(self) -> dict[str, int]:
        staged: Any = self.update.staged
        exchange = getattr(staged and staged.updates, "exchange", None)
        if exchange is None:
            return {}
        return {self._names[i]: owner for i, owner in zip(staged.indices, exchange.owners)}


def _check_clip(threshold: Any, model: Any) -> None:
    if threshold not in (None, math.inf):
        checks.number("qk_clip_threshold", threshold, positive=True)
    if model is not None:
        check_model(model)
    elif threshold not in (None, _DEFAULT_THRESHOLD):
        warnings.warn(
            "qk_clip_threshold has no effect without a model; pass model=ModelLayout(...)",
            stacklevel=3,
        )
