"""Fine-tune a published GPT-2 on a text file, and export it for Hugging Face."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from ms_optim import checks, files, plots
from ms_optim.commands import boolean
from ms_optim.commands._resume import check_same_run
from ms_optim.lm import passages
from ms_optim.lm.pretrained import WEIGHTS, Pretrained
from ms_optim.lm.text import read_text

_COUNTS = ("num_steps", "batch_size", "accumulation_steps", "eval_every", "eval_passages")
_FREE = ("text", "plot", "work_dir", "output", "resume", "eval_every", "layer_stats")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    switch: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "default": False}
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on Hugging Face")
    add("--text", help="a text file (default: the English help topics that ship with Python)")
    add("--optimizer", type=str.lower, choices=("muon", "adamw"), default="muon", help="its name")
    add("--learning_rate", type=float, default=2e-4, help="the peak rate")
    add("--weight_decay", type=float, default=0.01, help="decoupled, and not of norms and biases")
    add("--num_steps", type=int, default=60, help="updates")
    add("--batch_size", type=int, default=4, help="passages in a micro-batch")
    add("--accumulation_steps", type=int, default=1, help="micro-batches in an update")
    add("--context", type=int, help="the most tokens in a passage (default: 128, if that fits)")
    add("--eval_every", type=int, default=15, help="updates between validations and checkpoints")
    add("--eval_passages", type=int, default=32, help="the most that a validation reads")
    add("--seed", type=int, default=0, help="of the order of passages")
    add("--amp", choices=("float16", "bfloat16"), help="compute in this type")
    add("--average", type=float, help="validate and export a moving average with this decay")
    add("--layer_stats", **switch, help="log each layer's gradient, update and weight RMS")
    add("--work_dir", default="finetune_lm", help="keeps the checkpoint and the log")
    add("--resume", **switch, help="go on from the checkpoint in --work_dir")
    add("--output", help="the folder of the exported model (default: WORK_DIR/model)")
    add("--plot", help="where to draw the curves (default: WORK_DIR/loss.png)")


def run(args: argparse.Namespace) -> int:
    _check_numbers(args)
    text = read_text(args.text)
    if args.plot is not None:
        plots.check_path(args.plot)
    pretrained = Pretrained(args.model)
    found = passages.passages(text, pretrained.tokenizer, _context(args, pretrained))
    training, validation = passages.split(found, args.eval_passages)
    work_dir = Path(args.work_dir).expanduser()
    output = Path(args.output or work_dir / "model").expanduser()
    if pretrained.folder and output.exists() and output.samefile(pretrained.folder):
        raise ValueError(
            f"the export would replace the model {args.model!r}; give another --output"
        )
    check_same_run(work_dir, args, text, _FREE)
    output.mkdir(parents=True, exist_ok=True)
    files.check_output(output / WEIGHTS)

    import mindspore as ms

    from ms_optim.lm import finetune

    ms.set_context(mode=ms.GRAPH_MODE)
    job = finetune.Job(**{field.name: getattr(args, field.name) for field in fields(finetune.Job)})
    print(f"{len(training)} passages to train on, and {len(validation)} to validate on")
    trainer, curves = finetune.build_trainer(job, pretrained, training, validation, work_dir)
    trainer.fit(args.resume)
    (_, first), (steps, last) = (curves.losses["validation"][end] for end in (0, -1))
    print(f"validation loss {first:.5f} to {last:.5f} nats per token in {steps} steps")
    finetune.export(trainer, pretrained, output, job.average is not None)
    plot = args.plot or work_dir / "loss.png"
    with plots.panels(plot) as (axes,):
        axes.plot(*zip(*curves.losses["training"]), "C0", alpha=0.3, label="training")
        axes.plot(*zip(*curves.losses["validation"]), "C0o-", label="validation")
        axes.set(xlabel="step", ylabel="nats per token", title=f"{args.model}, {job.optimizer}")
        axes.legend()
    print(f"wrote {output} and {plot}")
    return 0


def _check_numbers(args: argparse.Namespace) -> None:
    for name in _COUNTS:
        checks.integer(name, getattr(args, name))
    checks.integer("seed", args.seed, minimum=0)
    for name in ("learning_rate", "weight_decay"):
        checks.number(name, getattr(args, name))
    if args.average is not None:
        checks.fraction("average", args.average)


def _context(args: argparse.Namespace, pretrained: Pretrained) -> int:
    limit = pretrained.config.n_positions
    if args.context is None:
        return min(128, limit)
    if args.context > limit:
        raise ValueError(f"--context is {args.context}, but the model has {limit} positions")
    return checks.integer("context", args.context, minimum=2)
