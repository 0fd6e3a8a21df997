"""For `auto_register: ms_optim_register.Muon` (or `.AdamW`), with this folder as REGISTER_PATH."""

from ms_optim.integrations.mindformers import AdamW, Muon

__all__ = ["AdamW", "Muon"]
