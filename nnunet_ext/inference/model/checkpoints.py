"""Reads the entries of a checkpoint that prediction needs."""

from typing import Any, TypedDict

import torch

from nnunet_ext.formats.digests import compute_weights_digest
from nnunet_ext.formats.plans import Plans, get_data_settings
from nnunet_ext.inference.model.allowlist import UntrustedModelError
from nnunet_ext.inference.model.files import ModelPath
from nnunet_ext.upstream.checkpoints import UntrustedCheckpointError, load_checkpoint_data
from nnunet_ext.utils.errors import UserError


class InferenceCheckpoint(TypedDict):
    """A checkpoint without optimizer state, log or case names. nnU-Net's predictors accept it as it is."""

    network_weights: dict[str, torch.Tensor]
    trainer_name: str
    original_trainer_name: str
    """Differs from ``trainer_name`` in an export under the name of nnU-Net's own trainer."""
    current_epoch: int
    init_args: dict[str, str]
    inference_allowed_mirroring_axes: tuple[int, ...] | None
    input_settings: dict[str, Any]
    """``get_input_settings`` of the plans that the checkpoint stores. Empty if it stores none."""


def read_checkpoint(path: ModelPath) -> InferenceCheckpoint:
    """Read a checkpoint of either format without running code from it."""
    try:
        data = load_checkpoint_data(path, InferenceCheckpoint.__annotations__)
        mirror_axes = data.get("inference_allowed_mirroring_axes")
        return InferenceCheckpoint(
            network_weights={key: weight.detach() for key, weight in data["network_weights"].items()},
            trainer_name=str(data["trainer_name"]),
            original_trainer_name=str(data.get("original_trainer_name", data["trainer_name"])),
            current_epoch=int(data.get("current_epoch") or 0),
            init_args={"configuration": str(data["init_args"]["configuration"])},
            inference_allowed_mirroring_axes=tuple(map(int, mirror_axes)) if mirror_axes else None,
            input_settings=_find_input_settings(data["init_args"]),
        )
    except UntrustedCheckpointError as error:
        raise UntrustedModelError(str(error)) from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not an nnU-Net checkpoint ({type(error).__name__}: {error}).") from error


def compute_state_digest(weights: dict[str, torch.Tensor]) -> str:
    """Return the digest of a state dict, which is the same in either file format and in an export."""
    return compute_weights_digest(weight.flatten().view(torch.uint8).numpy() for weight in weights.values())


def get_input_settings(plans: Plans, configuration: str) -> dict[str, Any]:
    """Return the part of the plans on which a trained network depends, and which its weights' shapes do not reveal."""
    settings = get_data_settings(plans, configuration)
    return {key: settings[key] for key in ("spacing", "normalization_schemes", "transpose_forward", "intensities")}


def _find_input_settings(init_args: dict[str, Any]) -> dict[str, Any]:
    try:
        return get_input_settings(init_args["plans"], init_args["configuration"])
    except (LookupError, TypeError, ValueError):
        return {}
