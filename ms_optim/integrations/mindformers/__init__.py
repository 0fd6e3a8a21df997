"""Our optimizers in MindFormers' jobs. docs/mindformers.md is the guide.

The names load on first use, so that a YAML can be checked before MindSpore is imported.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

# The folder for MindFormers' REGISTER_PATH; it also holds an example config.
REGISTER_PATH = str(Path(__file__).parent.with_name("register"))
_HOME = {
    "AdamW": "optimizers",
    "FusedAdamW": "optimizers",
    "Muon": "optimizers",
    "register": "optimizers",
    "load_state": "state",
}

__all__ = ["REGISTER_PATH", *_HOME]


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
