"""What nnU-Net 2.9 adds for shared models: trusted packages for plans, and the model hub's metadata."""

from pathlib import Path
from typing import Any

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.utils.files import read_json

_BUILTIN_PACKAGES = {"torch", "dynamic_network_architectures", "nnunetv2"}


def list_plugin_packages() -> list[str]:
    """Return the packages that the user allows plans to name, as plugins or in ``nnUNet_trusted_packages``."""
    if not IS_NNUNET_2_9:
        return []
    from nnunetv2.utilities.get_network_from_plans import trusted_packages

    return [package for package in trusted_packages() if package not in _BUILTIN_PACKAGES]


def read_hub_dice(model_directory: Path) -> Any:
    """Return the cross-validated Dice scores, by nnU-Net's label key, of a model from ``nnUNetv2_hub download``.

    That command writes ``ROOT/DATASET/VARIANT`` and ``ROOT/model_info.json``. For any other model, return None.
    """
    directory = model_directory.resolve()
    file = directory.parent.parent / "model_info.json"
    return read_json(file)["variants"][directory.name]["cv_dice_per_label"] if file.exists() else None
