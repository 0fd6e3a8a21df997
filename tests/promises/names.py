"""Lists the documented names of a commit with their arguments, as in goldens/names.

git archive COMMIT | tar -x -C OLD
PYTHONPATH=OLD python tests/promises/names.py > tests/goldens/names/COMMIT.txt
"""

import argparse
import inspect
import re
import tempfile
from importlib import import_module
from pathlib import Path

from mindspore import nn

import ms_optim
from ms_optim import commands

MODULES = ("ms_optim", "ms_optim.integrations.mindformers", "ms_optim.simulation")
Argument = inspect.Parameter
VARIADIC = Argument.VAR_POSITIONAL, Argument.VAR_KEYWORD


class Opaque:
    """A default that has no literal."""

    def __repr__(self):
        return "..."


def is_literal(value):
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def arguments(target):
    """Its arguments by name. A class that hands `**options` on also takes its bases' keywords."""
    found = dict(inspect.signature(target).parameters)
    hands_on = any(each.kind is Argument.VAR_KEYWORD for each in found.values())
    if hands_on and inspect.isclass(target) and is_ours(base := target.__mro__[1:]):
        inherited = arguments(next(k for k in base if "__init__" in vars(k)))
        if "args" in found:  # it hands everything on
            del found["args"]
        else:
            inherited = {
                name: each.replace(kind=Argument.KEYWORD_ONLY)
                for name, each in inherited.items()
                if each.kind is Argument.KEYWORD_ONLY and each.default is not Argument.empty
            }
        found |= {name: each for name, each in inherited.items() if name not in found}
    return {name: each for name, each in found.items() if name != "self"}


def is_ours(kinds):
    return next(k for k in kinds if "__init__" in vars(k)).__module__.startswith("ms_optim")


def flags(command):
    """A command's flags, and their defaults."""
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"ms_optim.commands.{command.replace('-', '_')}").add_arguments(parser)
    actions = parser._actions
    return {flag: each.default for each in actions for flag in each.option_strings or [each.dest]}


def instances(folder):
    """Objects whose attributes are set when they are built, by the names that the docs use."""
    network = nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, 2))
    optimizer = ms_optim.Muon(network.trainable_params())
    return {
        "optimizer": optimizer,
        "step": ms_optim.TrainStep(network, optimizer),
        "trainer": ms_optim.Trainer(network, optimizer, [(1,)], max_epochs=1, work_dir=folder),
    }


def _line(name, target):
    if not callable(target) or (inspect.isclass(target) and not is_ours(target.__mro__)):
        return name
    listed = sorted(arguments(target).values(), key=lambda each: each.kind)
    plain = [
        each.replace(
            annotation=Argument.empty,
            default=each.default
            if each.default is Argument.empty or is_literal(each.default)
            else Opaque(),
        )
        for each in listed
        if each.kind not in VARIADIC
    ]
    return f"{name}{inspect.Signature(plain)}"


def _documented(kind, pages):
    """The words that may be its members. An optimizer has many more, for the engine alone."""
    if issubclass(kind, nn.Optimizer):
        attributes = kind.__doc__.partition("Attributes:")[2]
        return set(re.findall(r"optimizer\.(\w+)", pages) + re.findall(r"  (\w+): ", attributes))
    return set(re.findall(r"(?<=[.`])[a-zA-Z]\w*|(?<=def )[a-z]\w*", pages)) - {"construct"}


def _members(kind, pages):
    ours = (base for base in kind.__mro__ if base.__module__.startswith("ms_optim"))
    return sorted({member for base in ours for member in vars(base)} & _documented(kind, pages))


def lines(root, folder):
    pages = "".join(page.read_text() for page in (root / "README.md", *root.glob("docs/*.md")))
    for module in map(import_module, filter(pages.__contains__, MODULES)):
        for name in module.__all__:
            target = getattr(module, name)
            yield _line(f"{module.__name__}:{name}", target)
            for member in _members(target, pages) if inspect.isclass(target) else ():
                yield _line(f"{module.__name__}:{name}.{member}", getattr(target, member))
    for name, instance in instances(folder).items():
        for attribute in sorted(_documented(type(instance), pages)):
            if not hasattr(type(instance), attribute) and hasattr(instance, attribute):
                yield f"instance {name} {attribute}"
    for command in commands.names():
        for flag, default in flags(command).items():
            yield f"command {command} {flag} {repr(default) if is_literal(default) else '...'}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*lines(Path(ms_optim.__file__).parents[1], scratch), sep="\n")
