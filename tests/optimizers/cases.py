"""The optimizers that the shared suite runs over. To test a new one, list it here."""

import numpy as np

import ms_optim
from ms_optim.accuracy import reference

OPTIMIZERS = ["Muon", "AdamW", "Adam", "Lamb"]
SHAPES = {"w": (6, 14), "b": (5,)}


def build(name, params, **options):
    return getattr(ms_optim, name)(params, **options)


def references(name, starts, **options):
    """One float64 rule for each array, as the optimizer `name` routes them by default."""
    if name != "Muon":
        return [getattr(reference, name)(start, **options) for start in starts]
    options = {"learning_rate": 2e-2, "weight_decay": 0.1, **options}
    shared = {key: options[key] for key in ("learning_rate", "weight_decay")}
    return [
        reference.Muon(start, **options)
        if np.ndim(start) > 1
        else reference.AdamW(start, betas=(0.95, 0.95), **shared)
        for start in starts
    ]
