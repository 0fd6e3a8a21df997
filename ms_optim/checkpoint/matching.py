"""Whether a checkpoint was made by this model and this optimizer."""

from collections.abc import Collection, Mapping

from ..engine.adapter import Adapter
from ..low_bit import plain_name
from . import legacy
from .reading import Saved

_ADVICE = "load_optimizer_states=False loads the weights alone"
_SAME_RULE = {"CautiousMuon": "Muon", "CautiousNorMuon": "NorMuon"}


def check_model(saved: Saved, keys: Collection[str]) -> None:
    """Refuse a checkpoint that has a parameter or buffer beyond these."""
    for key in saved.tensors:
        section, _, name = key.partition("/")
        if section in ("model", "buffer") and key not in keys:
            raise ValueError(f"{saved} is for another model: this one has no {name}")


def check_optimizer(saved: Saved, optimizer: Adapter) -> list[str]:
    """Refuse a checkpoint whose optimizer state means something else, or has other parts.

    Returns the names of the weights that the saved run did not train, whose state starts afresh.
    """
    kind, rules = saved.facts["optimizer"], optimizer.rule_names()
    other = f"{saved} is for another optimizer"
    if kind != optimizer.kind:
        other += f", {kind}, not {optimizer.kind}"
    before = saved_rules(saved, optimizer)
    for name, rule in rules.items():
        then, now = _meaning(before.get(name, rule)), _meaning(rule)
        if then != now:
            hint = ""
            if (then, now) == ("Muon", "NorMuon"):
                hint = ", so it lacks NorMuon's state: it was saved without neuron_beta"
            raise ValueError(
                f"{other}: {name} has the rule {rule} here, and {before[name]} there{hint}; "
                f"{_ADVICE}"
            )
    # Rules decide what state means, whichever class holds them. A stock optimizer has none.
    if kind != optimizer.kind and not (rules and before):
        raise ValueError(f"{other}; {_ADVICE}")
    ours, added = optimizer.state_names(), [name for name in rules if name not in before]
    theirs = [key.partition("/")[2] for key in saved.tensors if key.startswith("optimizer/")]
    if missing := _first_beyond(ours, [*theirs, *optimizer.state_names(added)]):
        raise ValueError(f"{other}: it lacks {missing}; {_ADVICE}")
    if extra := _first_beyond(theirs, ours):
        raise ValueError(f"{other}: this one has no {extra}; {_ADVICE}")
    return added


def is_master(name: str) -> bool:
    return plain_name(name).startswith("master.")


def step_counts(saved: Saved, optimizer: Adapter) -> dict[str, int]:
    """The counts of the weights that have missed updates, or that the saved run did not train."""
    before = saved_rules(saved, optimizer)
    added = (name for name in optimizer.rule_names() if name not in before)
    return {**dict.fromkeys(added, 0), **saved.facts.get("counts", {})}


def saved_rules(saved: Saved, optimizer: Adapter) -> Mapping[str, str]:
    """The name of each trained weight's rule, by the weight's name."""
    if "rules" in saved.facts:
        return dict(saved.facts["rules"])
    return legacy.rules(saved, optimizer.rule_names())


def _meaning(rule: str) -> str:
    """`cautious_decay` and a YAML's `eps` are settings, which leave the state's meaning alone."""
    rule = rule.removeprefix("Floored")
    return _SAME_RULE.get(rule, rule)


def _first_beyond(names: Collection[str], others: Collection[str]) -> str | None:
    """Neither masters count nor whether state is in 8 bits: those are settings."""
    known = set(map(plain_name, others))
    return next((x for x in names if plain_name(x) not in known and not is_master(x)), None)
