"""What Muon knows of a network: the protocol, the default routing, and a declared layout."""

from .protocol import MuonModel

__all__ = ["MuonModel"]
