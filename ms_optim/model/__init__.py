"""What Muon knows of a network: the protocol, the default routing, and a declared layout."""

from .attention import Attention, LatentAttention
from .layout import ModelLayout, Shard
from .max_logits import MaxLogits
from .protocol import MuonModel
from .splits import Experts, Fused

__all__ = [
    "Attention",
    "Experts",
    "Fused",
    "LatentAttention",
    "MaxLogits",
    "ModelLayout",
    "MuonModel",
    "Shard",
]
