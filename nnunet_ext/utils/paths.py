"""nnU-Net's three root directories, the datasets in them, and the cache directory. Imports no torch."""

import os
from pathlib import Path
from typing import Literal

from nnunet_ext.utils.errors import UserError

RootVariable = Literal["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"]
CACHE_ENV_VAR = "NNUNET_EXT_CACHE"


def get_root_directory(root: RootVariable) -> Path:
    """Return the directory that the environment variable ``root`` names."""
    if not os.environ.get(root):
        raise UserError(f"The environment variable {root} is not set. Set it to a directory: export {root}=~/{root}")
    return Path(os.environ[root])


def get_cache_directory() -> Path:
    """Return the per-user directory for data that can be recomputed. It may not exist yet."""
    if directory := os.environ.get(CACHE_ENV_VAR):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nnunet-ext")


def find_dataset_directory(root: RootVariable, dataset: int | str) -> Path:
    """Return the existing directory of ``dataset``, which is an ID or a full name such as ``Dataset003_Liver``."""
    parent = get_root_directory(root)
    candidates = parent.glob(f"Dataset{int(dataset):03d}_*") if str(dataset).isdecimal() else [parent / str(dataset)]
    matches = sorted(path for path in candidates if path.is_dir())
    if not matches:
        hint = {"nnUNet_raw": "convert it", "nnUNet_preprocessed": "preprocess it", "nnUNet_results": "train on it"}
        raise UserError(f"There is no dataset {dataset} in {parent} ({root}). Check it (-d), or {hint[root]} first.")
    if len(matches) > 1:
        names = ", ".join(path.name for path in matches)
        raise UserError(f"Several datasets in {parent} have the ID {dataset}: {names}. Renumber all but one.")
    return matches[0]
