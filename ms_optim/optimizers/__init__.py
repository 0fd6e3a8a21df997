"""The optimizers: each file has a rule's mathematics, and a constructor for it."""

from ..engine.optimizer import Optimizer
from ..engine.rule import MatrixRule, Rule, Slot, rule_named
from .adam import Adam, AdamRule, AdamWRule
from .adamw import AdamW
from .lamb import Lamb, LambRule
from .lion import Lion, LionRule
from .matrix import MatrixOptimizer
from .muon import CautiousMuonRule, Muon, MuonRule, NorMuonRule
from .soap import SOAP, SOAPRule
from .torch_state import load_torch_state

__all__ = [
    "SOAP",
    "Adam",
    "AdamRule",
    "AdamW",
    "AdamWRule",
    "CautiousMuonRule",
    "Lamb",
    "LambRule",
    "Lion",
    "LionRule",
    "MatrixOptimizer",
    "MatrixRule",
    "Muon",
    "MuonRule",
    "NorMuonRule",
    "Optimizer",
    "Rule",
    "SOAPRule",
    "Slot",
    "load_torch_state",
    "rule_named",
]
