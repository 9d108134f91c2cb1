"""The liver plan with a network of two stages of eight channels, for measurements in which its cost is irrelevant."""

from pathlib import Path

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_ext.trainers.reference_plans import create_liver_plans
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT
from nnunet_ext.upstream.checkpoints import save_checkpoint_data
from nnunet_ext.utils.files import write_json


def create_small_plans(kernel_size: int) -> dict:
    plans = create_liver_plans()
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"] |= {
        "n_stages": 2,
        "features_per_stage": [8, 8],
        "kernel_sizes": [[kernel_size] * 3] * 2,
        "strides": [[1, 1, 1], [2, 2, 2]],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
    }
    return plans


def build_planned_network(plans: dict, class_count: int, seed: int = 0) -> torch.nn.Module:
    torch.manual_seed(seed)
    return get_network_from_plans(*plans["configurations"]["3d_fullres"]["architecture"].values(), 1, class_count)


def write_model(
    directory: Path,
    plans: dict,
    network: torch.nn.Module,
    class_count: int,
    trainer: str = "nnUNetTrainer",
    mirror: bool = False,
    fold: int = 0,
) -> None:
    labels = {"background": 0} | {f"class {label}": label for label in range(1, class_count)}
    write_json(directory / "plans.json", plans)
    write_json(directory / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"})
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": trainer,
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2) if mirror else None,
    }
    (directory / f"fold_{fold}").mkdir(exist_ok=True)
    save_checkpoint_data(checkpoint, directory / f"fold_{fold}" / FINAL_CHECKPOINT)
