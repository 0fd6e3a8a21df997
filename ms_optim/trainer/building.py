"""A `Trainer` from ModelScope's `configuration.json`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mindspore import nn

from .. import checks, schedules
from ..configs import builders
from ..configs.reading import Section, read
from .hook import Hook, PeriodicHook
from .hooks.evaluation import EvaluationHook, MetricHook
from .hooks.optimization import LrSchedulerHook, OptimizerHook
from .loop import Trainer

_OWN = ("cfg_file", "model", "train_dataset", "optimizers", "muon_model")
_TRAIN = (
    *("work_dir", "max_epochs", "dataloader", "optimizer", "lr_scheduler", "hooks", "use_fp16"),
    *("seed", "offload", "activation_swap"),
)
_SGD = ("momentum", "dampening", "weight_decay", "nesterov")


def build_trainer(name: str = "trainer", default_args: Mapping[str, Any] | None = None) -> Trainer:
    """Build a `Trainer` from a config. What is passed in wins over what the file says.

    Args:
        name: "trainer".
        default_args: `cfg_file`, a path or a dict; `model`; `train_dataset`; `optimizers`, a pair
            of an optimizer and a schedule, either of which may be None; `muon_model`, for a Muon
            that the file describes; and any keyword of `Trainer`.
    """
    checks.choice("trainer", name, ("trainer",))
    keywords = [
        p.name for p in inspect.signature(Trainer).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    given = Section(default_args or {}, "").allow((*_OWN, *keywords)).values
    for key in ("model", "train_dataset"):
        if key not in given:
            raise ValueError(f"build_trainer needs {key!r}")
    top = read(given.get("cfg_file", {}))
    top.allow(("task", "framework", "train", "evaluation"), ("model", "pipeline", "preprocessor"))
    train = top.section("train").allow(_TRAIN)
    evaluation = top.section("evaluation").allow(("dataloader", "period"))
    options = {
        **_options(train, evaluation, given["model"]),
        **{k: given[k] for k in keywords if k in given},
    }
    for key in ("work_dir", "max_epochs"):
        if options[key] is None:
            raise ValueError(f"{key} is missing; pass it, or set train.{key}")

    pair = given.get("optimizers", (None, None))
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"optimizers must be a pair (optimizer, lr_scheduler), but got {pair!r}")
    optimizer = pair[0]
    if optimizer is None:
        optimizer = _optimizer(train, given["model"], given.get("muon_model"))
    elif "offload" in train:
        raise ValueError(
            "train.offload cannot apply to an optimizer that is passed in; give it offload="
        )
    if pair[1] is not None:
        options["lr_scheduler"] = pair[1]
    elif "lr_scheduler" in train and "lr_scheduler" not in options:
        options["lr_scheduler"] = _schedule(train.section("lr_scheduler"), optimizer)

    passed = list(given.get("hooks", ()))
    from_file = [
        h for h in _hooks(train, evaluation) if not any(isinstance(p, type(h)) for p in passed)
    ]
    options["hooks"] = [*from_file, *passed]
    return Trainer(given["model"], optimizer, given["train_dataset"], **options)


def _options(train: Section, evaluation: Section, model: nn.Cell) -> dict[str, Any]:
    loader, eval_loader = (_loader(section) for section in (train, evaluation))
    options = {
        "work_dir": train.text("work_dir"),
        "max_epochs": train.integer("max_epochs"),
        "use_fp16": train.flag("use_fp16"),
        "seed": train.integer("seed", 0, minimum=0),
        "batch_size": loader.integer("batch_size_per_gpu"),
        "shuffle": loader.flag("shuffle"),
        "drop_last": loader.flag("drop_last"),
        "eval_batch_size": eval_loader.integer("batch_size_per_gpu"),
    }
    for key in ("shuffle", "drop_last"):
        if eval_loader.flag(key):
            eval_loader.warn(key, "evaluation takes every item, in order")
    if "activation_swap" in train:
        swap = builders.swap(train.section("activation_swap"), model)
        options["swap_blocks"], options["swap_config"] = swap
    return options


def _loader(parent: Section) -> Section:
    section = parent.section("dataloader")
    section.allow(
        ("batch_size_per_gpu", "workers_per_gpu", "shuffle", "drop_last"), ("pin_memory",)
    )
    if section.integer("workers_per_gpu", 0, minimum=0) > 1:
        section.warn("workers_per_gpu", "for parallel loading, pass a mindspore.dataset pipeline")
    return section


def _settings(section: Section) -> Section:
    """A section without the keys that say what it builds and how that is used."""
    own = {key: value for key, value in section.values.items() if key not in ("type", "options")}
    return Section(own, section.path)


def _optimizer(train: Section, model: nn.Cell, muon_model: Any) -> nn.Optimizer:
    if "optimizer" not in train:
        raise ValueError("there is no optimizer; pass optimizers, or set train.optimizer")
    section, weights = train.section("optimizer"), model.trainable_params()
    kind, params = section.choice("type", (*builders.OPTIMIZER_KEYS, "SGD")), _settings(section)
    offload = builders.offload(train.section("offload")) if "offload" in train else None
    if kind != "SGD":
        return builders.optimizer(kind, params, weights, offload=offload, model=muon_model)
    if offload is not None:
        raise ValueError("train.offload works with Muon, AdamW, Adam and Lamb, but not with SGD")
    params.allow(("lr", *_SGD))
    numbers = {key: params.number(key, 0) for key in _SGD[:3]}
    with params.blamed():
        return nn.SGD(
            weights, params.number("lr", 1e-3), nesterov=params.flag("nesterov"), **numbers
        )


def _schedule(section: Section, optimizer: nn.Optimizer) -> nn.Cell:
    if optimizer.dynamic_lr:
        raise ValueError(f"{section.path} is given, but the optimizer already has a schedule")
    rate = optimizer.learning_rate[0] if optimizer.is_group_lr else optimizer.learning_rate
    kind = section.choice("type", schedules.__all__)
    return builders.schedule(kind, _settings(section), float(rate))


def _hooks(train: Section, evaluation: Section) -> Iterator[Hook]:
    for key, kind in (("optimizer", OptimizerHook), ("lr_scheduler", LrSchedulerHook)):
        if "options" in train.section(key):
            yield _hook(kind, train.section(key).section("options"))
    if "period" in evaluation:
        yield _hook(EvaluationHook, evaluation.section("period"))
    listed = train.values.get("hooks", [])
    if not isinstance(listed, list | tuple):
        raise TypeError(f"train.hooks must be a list, but is {listed!r}")
    known = {kind.__name__: kind for kind in _subclasses(Hook)}
    for number, values in enumerate(listed):
        section = Section(values, f"train.hooks[{number}]")
        yield _hook(known[section.choice("type", sorted(known))], _settings(section))


def _hook(kind: type[Hook], section: Section) -> Hook:
    names = list(inspect.signature(kind).parameters)
    options = section.allow(names).keywords(names)
    with section.blamed():
        return kind(**options)


def _subclasses(base: type[Hook]) -> Iterator[type[Hook]]:
    """Every kind of hook that has been defined, users' own included."""
    for kind in base.__subclasses__():
        if kind not in (PeriodicHook, MetricHook) and not kind.__name__.startswith("_"):
            yield kind
        yield from _subclasses(kind)
