"""Whatever a released commit documented is still there. More may be added."""

import ast
import inspect
import pkgutil
from functools import cache
from pathlib import Path

import pytest

from ms_optim.integrations import mindformers
from tests.promises.names import VARIADIC, Argument, arguments, flags, instances
from tests.support import parameters

LISTS = sorted((Path(__file__).parents[1] / "goldens/names").glob("*.txt"))
# Differences that break no program.
HARMLESS = {
    # None moves a schedule that counts steps with each update, where True left its rate at 0.
    "ms_optim:LrSchedulerHook has another default for by_epoch",
    # None is "dynamic" in float16, the only type that it had.
    "ms_optim:MixedPrecisionHook has another default for loss_scale",
    # It is among the **keys now, as a test below shows.
    "ms_optim.integrations.mindformers:Muon lacks swap",
    # It was always refused, and only seemed to be among the **options.
    "ms_optim:AdamW lacks adam_w_mode",
    "ms_optim.integrations.mindformers:AdamW lacks adam_w_mode",
    "ms_optim.integrations.mindformers:FusedAdamW lacks adam_w_mode",
    # None is each of these as before, unless the new --lora is given.
    "command finetune-lm --optimizer 'muon' has another default",
    "command finetune-lm --learning_rate 0.0002 has another default",
    # None compiles and reports rank 0 as before, and also measures the other stages' memory.
    "command dry-run --rank 0 has another default",
    # None tells that the flag was not given, and is "jordan" with Newton–Schulz.
    "command train-lm --ns_coefficients 'jordan' has another default",
}


def call_faults(name, signature):
    """The ways in which a call that fitted `signature` would now fail, or mean something else."""
    try:
        target = pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        yield "is gone"
        return
    if not signature:
        return
    before = inspect.signature(eval(f"lambda {signature.removesuffix(')')}: 0")).parameters
    now = arguments(target)
    places = [key for key, each in now.items() if each.kind < Argument.VAR_POSITIONAL]
    for place, (key, old) in enumerate(before.items()):
        if key not in now:
            yield f"lacks {key}"
        elif old.kind < Argument.VAR_POSITIONAL and key not in places[place : place + 1]:
            yield f"has moved {key}"
        elif now[key].kind is Argument.POSITIONAL_ONLY and old.kind is not now[key].kind:
            yield f"no longer takes {key} by name"
        elif old.default is not Argument.empty and differs(old.default, now[key].default):
            yield f"has another default for {key}"
    for key, each in now.items():
        if key not in before and each.kind not in VARIADIC and each.default is Argument.empty:
            yield f"now needs {key}"


def differs(old, new):
    return new is Argument.empty or (old is not ... and old != new)


def faults(line, built, flags_of):
    kind, *words = line.split(" ", 3)
    if kind == "instance":
        return [] if hasattr(built[words[0]], words[1]) else ["is gone"]
    if kind == "command":
        command, flag, default = words
        if flag not in flags_of(command):
            return ["is gone"]
        old, new = ast.literal_eval(default), flags_of(command)[flag]
        if isinstance(old, tuple) and set(old) <= set(new):  # a benchmark may gain parts
            return []
        return ["has another default"] if differs(old, new) else []
    name, _, signature = line.partition("(")
    return list(call_faults(name, signature))


@pytest.mark.parametrize("path", LISTS, ids=lambda path: path.stem)
def test_every_documented_name_takes_its_arguments_and_has_its_defaults(path, tmp_path):
    built, flags_of = instances(tmp_path), cache(flags)
    found = {
        f"{line.partition('(')[0]} {fault}"
        for line in path.read_text(encoding="utf-8").splitlines()
        for fault in faults(line, built, flags_of)
    }
    assert not found - HARMLESS


@pytest.mark.filterwarnings("ignore:.*tmpfs")
def test_the_yamls_muon_still_takes_swap(library):
    assert mindformers.Muon(parameters({"w": (2, 2)}), swap=True).offload is not None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ms_optim:MultiStepLR(lr, milestones)", []),  # gamma has been added
        ("ms_optim:MultiStepLR(lr, milestones, gamma=0.1, *, last=0)", ["lacks last"]),
        ("ms_optim:MultiStepLR(lr, milestones, gamma=0.5)", ["has another default for gamma"]),
        ("ms_optim:MultiStepLR(milestones, lr)", ["has moved milestones", "has moved lr"]),
        ("ms_optim:MultiStepLR(lr)", ["now needs milestones"]),
        ("ms_optim:Muon(params, *, offload=None, ofload=None)", ["lacks ofload"]),
        ("ms_optim:TrainStep.forwards()", ["is gone"]),
        ("command compare --absent None", ["is gone"]),
        ("instance step absent", ["is gone"]),
    ],
)
def test_a_break_is_found_and_an_addition_is_none(line, expected):
    assert faults(line, {"step": object()}, flags) == expected
