"""Fine-tuning runs that differ only in the optimizer, its rate, and whether there is an adapter."""

from collections.abc import Mapping, Sequence

import numpy as np

from ms_optim.lm.finetune import Job, build_optimizer
from ms_optim.lm.gpt2 import GPT2
from ms_optim.lm.passages import Passage, collate
from ms_optim.lm.pretrained import Pretrained
from ms_optim.training import TrainStep


def losses_after(
    job: Job,
    pretrained: Pretrained,
    training: Sequence[Passage],
    held_out: Mapping[str, Sequence[Passage]],
    updates: int,
) -> dict[str, float]:
    """The loss per token of each held-out set, after this many of the job's updates."""
    gpt2 = GPT2(pretrained.config, pretrained.weights, job.dropout, job.adapter)
    step = TrainStep(gpt2, build_optimizer(gpt2, job), clip_norm=1.0)
    order = np.random.default_rng(job.seed).permutation(len(training))
    for batch in np.resize(order, (updates, job.batch_size)):
        step(**collate([training[n] for n in batch]))
    with step.evaluating():
        return {name: _loss(step, rows) for name, rows in held_out.items()}


def _loss(step: TrainStep, rows: Sequence[Passage]) -> float:
    outputs = [step.forward(**collate(rows[n : n + 4])) for n in range(0, len(rows), 4)]
    losses, counts = ([float(each[key]) for each in outputs] for key in ("loss", "tokens"))
    return float(np.average(losses, weights=counts))
