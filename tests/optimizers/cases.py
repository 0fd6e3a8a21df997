"""The optimizers that the shared suite runs over. To test a new one, list it here."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ms_optim
from ms_optim.accuracy import reference

OPTIMIZERS = ["Muon", "AdamW", "Adam", "Lamb", "Lion"]
SHAPES = {"w": (6, 14), "b": (5,)}


@dataclass
class Lion:
    """Algorithm 2 of Chen et al., in float64."""

    weight: Any
    learning_rate: float = 1e-4
    betas: tuple = (0.9, 0.99)
    weight_decay: float = 0.0
    m: Any = 0.0

    def step(self, gradient):
        g = np.asarray(gradient, np.float64)
        c = self.betas[0] * self.m + (1 - self.betas[0]) * g
        self.weight = self.weight - self.learning_rate * (
            np.sign(c) + self.weight_decay * self.weight
        )
        self.m = self.betas[1] * self.m + (1 - self.betas[1]) * g
        return self.weight


def build(name, params, **options):
    return getattr(ms_optim, name)(params, **options)


def references(name, starts, **options):
    """One float64 rule for each array, as the optimizer `name` routes them by default."""
    if name != "Muon":
        return [
            (Lion if name == "Lion" else getattr(reference, name))(start, **options)
            for start in starts
        ]
    options = {"learning_rate": 2e-2, "weight_decay": 0.1, **options}
    shared = {key: options[key] for key in ("learning_rate", "weight_decay")}
    return [
        reference.Muon(start, **options)
        if np.ndim(start) > 1
        else reference.AdamW(start, betas=(0.95, 0.95), **shared)
        for start in starts
    ]
