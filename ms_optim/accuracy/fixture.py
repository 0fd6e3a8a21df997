"""MindFormers' accuracy fixture in float64 NumPy: Dense 8→4, ReLU, Dense 4→1, mean L1 loss.

The network, its data and its initial weights are those of the optimizer system tests of
MindFormers (Huawei, Apache-2.0), commit 167a50dec. Nothing in it is random.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ms_optim.accuracy import reference

_float32 = partial(np.array, dtype=np.float32)

# fmt: off
INITIAL_WEIGHTS = {
    "fc1.weight": _float32([
        [0.72346634, 0.95608497, 0.4084163, 0.18627149,
         0.6942514, 0.39767185, 0.24918061, 0.4548748],
        [0.7203382, 0.19086994, 0.76286614, 0.87920564,
         0.3169892, 0.9462494, 0.62827677, 0.27504718],
        [0.3544535, 0.2524781, 0.5370583, 0.8313121,
         0.6670143, 0.0488653, 0.62225235, 0.7546456],
        [0.17985944, 0.05106374, 0.31064633, 0.4863033,
         0.848814, 0.5523157, 0.20295663, 0.7213356],
    ]),
    "fc1.bias": _float32([0.79708564, 0.13728078, 0.66322654, 0.88128525]),
    "fc2.weight": _float32([[0.8473515, 0.50923985, 0.42287776, 0.29769543]]),
    "fc2.bias": _float32([0.09996348]),
}
# fmt: on
MUON_INDICES = (0, 2)
BIAS_BETAS, BIAS_EPS = (0.95, 0.95), 1e-8  # of the AdamW that Muon gives the biases


def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and labels of a step, counted from 0."""
    return np.full((2, 8), step, np.float32), np.full((2, 1), step + 1, np.float32)


def loss_and_gradients(weights: Sequence[np.ndarray], step: int) -> tuple[float, list[np.ndarray]]:
    """Return a step's loss, and its gradients in the order of `INITIAL_WEIGHTS`."""
    weight1, bias1, weight2, bias2 = weights
    inputs, labels = batch(step)
    hidden = np.maximum(inputs @ weight1.T + bias1, 0)
    error = hidden @ weight2.T + bias2 - labels
    by_output = np.sign(error) / error.size
    by_hidden = (by_output @ weight2) * (hidden > 0)
    gradients = [by_hidden.T @ inputs, by_hidden.sum(0), by_output.T @ hidden, by_output.sum(0)]
    return float(np.abs(error).mean()), gradients


def run_muon(num_steps: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """Train with Muon's keyword `options`, and return the arrays of the run's npz."""
    shared = {name: options[name] for name in ("learning_rate", "weight_decay")}
    rules = [
        reference.Muon(weight, **options)
        if index in MUON_INDICES
        else reference.AdamW(weight, betas=BIAS_BETAS, eps=BIAS_EPS, **shared)
        for index, weight in enumerate(INITIAL_WEIGHTS.values())
    ]
    return {
        "losses": _train(rules, num_steps),
        **dict.fromkeys(("num_muon_m", "num_moments1", "num_moments2"), len(rules)),
        **{f"muon_m_{index}": rules[index].m for index in MUON_INDICES},
    }


def run_adamw(
    num_steps: int, layers: Sequence[tuple[float, float]], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Train with each layer's (rate, decay) and AdamW's other keyword `options`."""
    # MindFormers takes 1 − β from a float32 β.
    betas = tuple(float(np.float32(beta)) for beta in options.get("betas", (0.9, 0.999)))
    options, rules = {**options, "betas": betas}, []
    for index, weight in enumerate(INITIAL_WEIGHTS.values()):
        rate, decay = layers[index // 2]
        rules.append(reference.AdamW(weight, learning_rate=rate, weight_decay=decay, **options))
    return {
        "losses": _train(rules, num_steps),
        **{f"exp_avg_{index}": rule.m for index, rule in enumerate(rules)},
        **{f"exp_avg_sq_{index}": rule.v for index, rule in enumerate(rules)},
    }


def _train(rules: Sequence[Any], num_steps: int) -> np.ndarray:
    losses = np.empty(num_steps)
    for step in range(num_steps):
        losses[step], gradients = loss_and_gradients([rule.weight for rule in rules], step)
        for rule, gradient in zip(rules, gradients):
            rule.step(gradient)
    return losses
