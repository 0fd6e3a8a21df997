"""Whether a checkpoint was made by this model and this optimizer."""

from collections.abc import Collection, Mapping

from .adapter import Adapter
from .checkpoint import Saved

_ADVICE = "load_optimizer_states=False loads the weights alone"


def check_model(saved: Saved, keys: Collection[str]) -> None:
    """Refuse a checkpoint that has a parameter or buffer beyond these."""
    for key in saved.tensors:
        section, _, name = key.partition("/")
        if section in ("model", "buffer") and key not in keys:
            raise ValueError(f"{saved} is for another model: this one has no {name}")


def check_optimizer(saved: Saved, optimizer: Adapter) -> None:
    """Refuse a checkpoint whose optimizer state means something else, or has other parts."""
    kind, rules = saved.facts["optimizer"], optimizer.rule_names()
    other = f"{saved} is for another optimizer"
    if kind != optimizer.kind:
        other += f", {kind}, not {optimizer.kind}"
    before = saved.facts["rules"] if "rules" in saved.facts else _rules_of_format_1(saved, rules)
    for name, rule in rules.items():
        if before.get(name, rule) != rule:
            raise ValueError(
                f"{other}: {name} has the rule {before[name]} there, and {rule} here; {_ADVICE}"
            )
    # Rules decide what state means, whichever class holds them. A stock optimizer has none.
    if kind != optimizer.kind and not (rules and before):
        raise ValueError(f"{other}; {_ADVICE}")
    ours = optimizer.state_names()
    theirs = [key.partition("/")[2] for key in saved.tensors if key.startswith("optimizer/")]
    for name in _beyond(ours, theirs):
        if name.startswith("neuron_v."):
            raise ValueError(
                f"{saved} lacks NorMuon's state ({name}): it was saved without neuron_beta; "
                f"{_ADVICE}"
            )
        raise ValueError(f"{other}: it lacks {name}; {_ADVICE}")
    for name in _beyond(theirs, ours):
        raise ValueError(f"{other}: this one has no {name}; {_ADVICE}")


def _beyond(names: Collection[str], others: Collection[str]) -> list[str]:
    known = set(others)
    return [name for name in names if name not in known]


def _rules_of_format_1(saved: Saved, names: Collection[str]) -> Mapping[str, str]:
    """It names only the optimizer's class. Which state a parameter has tells the rest."""
    kind = saved.facts["optimizer"]
    if kind.startswith("nn."):
        return {}
    keys = (key.removeprefix("optimizer/") for key in saved.tensors if key.startswith("optimizer/"))
    with_state = {key.partition(".")[2] for key in keys}
    elementwise = "AdamW" if kind == "Muon" else kind
    return {
        name: "Muon" if f"optimizer/muon_m.{name}" in saved.tensors else elementwise
        for name in names
        if name in with_state
    }
