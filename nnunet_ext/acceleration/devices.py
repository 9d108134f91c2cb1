"""The selection of a torch device."""

import torch

from nnunet_ext.utils.errors import UserError


def select_device(name: str | None) -> torch.device:
    """Return the device ``name``, or for None the first available one of cuda, mps and cpu."""
    available = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name and name not in available:
        raise UserError(f"device is {name!r}, but this host has only {', '.join(available)}. Choose one (-device).")
    return torch.device(name or available[0])
