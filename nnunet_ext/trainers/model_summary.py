"""The parameter count and memory of trainers' networks on a dataset's plans."""

from collections.abc import Sequence
from typing import Any

import torch

from nnunet_ext.acceleration.config import get_autocast_dtype
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.plans import Plans, read_plans
from nnunet_ext.trainers.memory_estimation import MemoryEstimate, estimate_memory
from nnunet_ext.trainers.name_parser import MAIN_TRAINERS
from nnunet_ext.trainers.registry import find_trainer
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.paths import find_dataset_directory


def list_trainers(
    dataset: int | str, configuration: str, plans: str = "nnUNetPlans", trainers: Sequence[str] = MAIN_TRAINERS
) -> dict[str, MemoryEstimate]:
    """Estimate each trainer's parameter count and training memory, in the dtype that this host would train in.

    Args:
        dataset: The ID or name of a preprocessed dataset.
        configuration: A configuration of the plans, such as ``"3d_fullres"``.
        plans: The name of the plans.
        trainers: Trainer names. The default is ``Fast`` and the four papers' networks.

    Returns:
        The estimate for each trainer name.

    Raises:
        UserError: If the dataset, the plans, the configuration or a trainer does not exist.
    """
    plans_data, dataset_json = read_preprocessed_plans(dataset, configuration, plans)
    dtype = get_autocast_dtype(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    return {
        name: estimate_memory(find_trainer(name), plans_data, configuration, dataset_json, dtype) for name in trainers
    }


def read_preprocessed_plans(dataset: int | str, configuration: str, name: str) -> tuple[Plans, dict[str, Any]]:
    """Read the plans of a preprocessed dataset, which must have ``configuration``, and its dataset.json."""
    directory = find_dataset_directory("nnUNet_preprocessed", dataset)
    if not (directory / f"{name}.json").is_file():
        raise UserError(f"There are no plans {name} in {directory}. Check that name (-p), or preprocess the dataset.")
    dataset_json = DatasetJson.read(directory / "dataset.json")
    plans = read_plans(directory / f"{name}.json", len(dataset_json.channels))
    if configuration not in plans["configurations"]:
        raise UserError(f"{name} has no configuration {configuration}, only {', '.join(plans['configurations'])}.")
    return plans, dataset_json.content
