"""nnU-Net trainers, their losses and their names.

``from nnunet_ext.trainers import NAME`` works for every trainer name, and imports torch only then.
"""

import importlib
from typing import Any

from nnunet_ext.trainers.name_parser import PREFIX, split_suffixes


def __getattr__(name: str) -> Any:
    if name.lower().startswith(PREFIX.lower()) or split_suffixes(name).stem != name:
        return getattr(importlib.import_module(f"{__name__}.registry"), name)
    raise AttributeError(name)
