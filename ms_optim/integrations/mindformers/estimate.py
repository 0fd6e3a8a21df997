"""A whole job's peak device memory, estimated from compiles of a few layers.

A step has two high points. Before a backward pass, a stage holds the activations of its
micro-batches in flight. In the update, it holds a float32 copy of all gradients. So the estimate is
the small job's peak, plus the Parameters that it lacks, plus the larger of what it lacks of these.
"""

from collections import Counter
from copy import deepcopy

from . import pipeline
from .config import MODEL, Config, cut_layers, get, parallel_size, put
from .footprint import Footprint
from .pipeline import Stage

Probe = tuple[Config, int]  # a job, and the rank to measure
_WIDE = 1 << 18  # a rank's share of a vocabulary whose logits are sure to be a step's peak


class Estimate:
    """Says what to measure of a job cut to `layers`, and makes the estimate from that.

    Attributes:
        probes: By name. Some may be the same.
    """

    def __init__(self, config: Config, layers: int) -> None:
        _check_modelled(config)
        small = _cut(config, max(layers, 2))  # two, for a first and a last stage and layer
        self.whole, self.cut = pipeline.stages(config), pipeline.stages(small)
        self.probes = {"first": (small, 0), "last": (small, self.cut[-1].rank)}
        # With the peak at the end of the forward pass, a second layer adds just what it keeps.
        one = _cut(config, 1)
        put(one, f"{MODEL}.vocab_size", _WIDE * parallel_size(config, "model_parallel"))
        self._add_pair("usual", one)
        if any(stage.kept for stage in self.whole):
            put(one := deepcopy(one), "recompute_config.recompute", False)
            self._add_pair("kept", one)

    def _add_pair(self, name: str, one: Config) -> None:
        put(two := deepcopy(one), f"{MODEL}.num_hidden_layers", 2)
        self.probes |= {f"one {name}": (one, 0), f"two {name}": (two, 0)}

    def heaviest(self, measured: dict[str, Footprint]) -> tuple[Stage, Footprint]:
        """The stage with the highest peak, given each probe's footprint."""
        found = [(stage, self._of_stage(stage, measured)) for stage in self.whole]
        return max(found, key=lambda pair: pair[1].peak)

    def _of_stage(self, stage: Stage, measured: dict[str, Footprint]) -> Footprint:
        first, last = measured["first"], measured["last"]
        base, like = (last, self.cut[-1]) if stage is self.whole[-1] else (first, self.cut[0])
        if 0 not in first.by_layer:
            raise ValueError("there is no estimate for a model without decoder.layers")
        # The small job's last layer has experts if any has.
        dense, other = first.by_layer[0], last.by_layer[self.cut[-1].layers[-1]]
        layers = {n: dense if i < stage.dense else other for i, n in enumerate(stage.layers)}
        is_end = stage in (self.whole[0], self.whole[-1])  # with the embedding, or with the head
        outside = base.by_layer[None] if is_end else Counter[str]()
        lacking = sum(layers.values(), outside.copy())
        lacking.subtract({kind: base.total(kind) for kind in ("resident", "gradients")})
        activations = _activations(stage, measured) - _activations(like, measured)
        added = lacking["resident"] + max(lacking["gradients"], round(activations))
        by_layer = layers | {None: outside}
        return Footprint(base.peak + added, base.reserved + added, by_layer, base.groups)


def _check_modelled(config: Config) -> None:
    settings = {
        pipeline.SCHEDULER: (None, "1f1b", "gpipe"),
        "parallel_config.seq_split_num": (None, 1),
        "swap_config.swap": (None, False),
    }
    for path, known in settings.items():
        if (value := get(config, path)) not in known:
            raise ValueError(f"there is no estimate for {path}: {value}; leave out --layers")


def _cut(config: Config, layers: int) -> Config:
    cut_layers(config := deepcopy(config), layers)
    return config


def _activations(stage: Stage, measured: dict[str, Footprint]) -> float:
    total = 0
    for name, count in (("usual", len(stage.layers) - stage.kept), ("kept", stage.kept)):
        if count:
            one, two = (measured[f"{size} {name}"] for size in ("one", "two"))
            total += count * max(
                two.peak - two.total("resident") - one.peak + one.total("resident"), 0
            )
    return stage.in_flight * total
