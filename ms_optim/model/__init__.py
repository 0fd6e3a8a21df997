"""What Muon knows of a network: the protocol, the default routing, and a declared layout."""

from ..parallel import Shard
from .attention import Attention, LatentAttention
from .layout import ModelLayout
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
