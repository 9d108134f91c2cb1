"""A trained nnU-Net model, loaded from a results directory or a zip without running code from it."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.plans import validate_prediction_plans
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.imaging.lesions import LabelProfiles
from nnunet_ext.inference.model.allowlist import RASTER_READERS, REORIENTING_READERS, validate_plan_names
from nnunet_ext.inference.model.checkpoints import (
    InferenceCheckpoint,
    compute_state_digest,
    get_input_settings,
    read_checkpoint,
)
from nnunet_ext.inference.model.files import (
    EXPORT_FORMAT,
    EXPORT_MARKER_FILE,
    ModelPath,
    find_fold_checkpoints,
    find_model_directory,
    read_model_json,
)
from nnunet_ext.inference.model.orientation import find_local_orientations
from nnunet_ext.inference.model.postprocessing_steps import load_postprocessing
from nnunet_ext.inference.model.training_metadata import FoldMetadata, load_fold_metadata, merge_validation_dice
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT, get_checkpoint_name
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path


@dataclass(frozen=True, eq=False)
class Model:
    """The result of ``load_model``. ``checkpoints``, ``weight_digests`` and ``facts`` are by fold."""

    directory: ModelPath
    plans: PlansManager
    configuration: ConfigurationManager
    dataset: DatasetJson
    labels: LabelManager
    checkpoint_name: str
    checkpoints: dict[str, InferenceCheckpoint]
    largest_only: list[list[int]]
    """nnU-Net's determined post-processing: in sequence, each set of labels keeps only its largest component."""
    weight_digests: dict[str, str]
    facts: dict[str, FoldMetadata]

    @property
    def name(self) -> str:
        """The name of the directory in ``nnUNet_results`` in which it was trained."""
        return str(ModelName(self.trainer_name, self.plans.plans_name, self.configuration_name))

    @property
    def reorients(self) -> bool:
        """Whether its reader reorients every scan to RAS."""
        return self.plans.plans["image_reader_writer"] in REORIENTING_READERS

    @property
    def reads_as_nibabel(self) -> bool:
        return self.plans.plans["image_reader_writer"].startswith("Nibabel")

    @cached_property
    def orientations(self) -> Counter[str]:
        """The number of training cases in each orientation, as the network saw them. Empty if that is unknown."""
        if self.reorients or self.raster_suffix:
            return Counter(["RAS"] if self.reorients else [])
        recorded = sum((Counter(fold.orientations) for fold in self.facts.values()), Counter())
        return recorded or find_local_orientations(self.plans.plans, self.dataset)

    @property
    def validation_dice(self) -> dict[str, float]:
        """The mean Dice score on held-out cases by label name, over the loaded folds. Empty if it is unknown."""
        return merge_validation_dice(self.facts)

    @property
    def label_profiles(self) -> LabelProfiles | None:
        """The statistics that distinguish organs from lesions, from the fold that measured the most training masks."""
        profiled = [fold for fold in self.facts.values() if fold.label_profiles]
        return max(profiled, key=lambda fold: fold.cases_measured).label_profiles if profiled else None

    @property
    def mirrors_every_axis(self) -> bool:
        """Whether training did. nnU-Net's default trainer always does, even if a checkpoint does not record it."""
        return self.trainer_name == "nnUNetTrainer" or len(self.mirror_axes) >= len(self.configuration.patch_size)

    @property
    def trainer_name(self) -> str:
        return self._first_checkpoint["original_trainer_name"]

    @property
    def builder_name(self) -> str:
        """The trainer that builds the network. For an export that needs no plugin, it is one of nnU-Net's own."""
        return self._first_checkpoint["trainer_name"]

    @property
    def configuration_name(self) -> str:
        return self._first_checkpoint["init_args"]["configuration"]

    @property
    def mirror_axes(self) -> tuple[int, ...]:
        return self._first_checkpoint["inference_allowed_mirroring_axes"] or ()

    @property
    def weights(self) -> list[dict[str, torch.Tensor]]:
        return [checkpoint["network_weights"] for checkpoint in self.checkpoints.values()]

    @property
    def raster_suffix(self) -> str | None:
        """The extension of the files that the model reads, if they are PNG, BMP or TIFF."""
        is_raster = self.plans.plans["image_reader_writer"] in RASTER_READERS
        return self.dataset.file_ending.lower() if is_raster else None

    @property
    def input_channels(self) -> int:
        """The network's channel count: that of the scan, and for a cascade one more for each foreground label."""
        is_cascade = self.configuration.previous_stage_name is not None
        return len(self.dataset.channels) + is_cascade * len(self.labels.foreground_labels)

    @property
    def _first_checkpoint(self) -> InferenceCheckpoint:
        return next(iter(self.checkpoints.values()))


Models = Model | StrPath | Sequence[Model | StrPath]
"""One model, or several for an ensemble."""


def load_model(
    source: StrPath,
    folds: Sequence[int | str] | None = None,
    checkpoint: str = FINAL_CHECKPOINT,
    configuration: str | None = None,
) -> Model:
    """Load a trained model without running code from it. Reuse the result, since it keeps its built networks.

    Args:
        source: A results directory, a zip from ``export`` or nnU-Net, or a directory from ``nnUNetv2_hub download``.
        folds: The folds to average. By default every numbered fold that has the checkpoint, or else ``"all"``.
        checkpoint: The name of the checkpoint in each fold. Either file format is found, whatever its extension.
        configuration: Selects a model, such as ``"3d_fullres"``, if ``source`` contains several.

    Returns:
        The model, for ``predict``, ``segment`` and ``export``.

    Raises:
        UserError: The model is missing, incomplete, corrupt or inconsistent, or it needs code that is not allowed.
    """
    return _load_directory(find_model_directory(expand_path(source), configuration), folds, checkpoint)


def resolve_model(model: Model | StrPath) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def resolve_models(models: Models) -> list[Model]:
    return list(map(resolve_model, [models] if isinstance(models, Model | str | os.PathLike) else models))


def load_stages(model: Model) -> list[Model]:
    """Return the models that run in sequence: ``model``, after its first stage if it is a cascade.

    nnU-Net stores that stage in a sibling directory, and uses all its folds.
    """
    if (stage := model.configuration.previous_stage_name) is None:
        return [model]
    name = str(ModelName(model.builder_name, model.plans.plans_name, stage))
    parent: Any = model.directory.resolve().parent if isinstance(model.directory, Path) else model.directory.parent
    for sibling in parent.iterdir():
        if sibling.name == name:
            previous = _load_directory(sibling, None, model.checkpoint_name)
            if previous.configuration.previous_stage_name is None:
                return [previous, model]
    raise UserError(
        f"{model.directory} is the second stage of a cascade, and its first stage {name} is not in the same parent "
        "directory. Put it there, or pass the masks of that stage to predict (-prev_stage_predictions)."
    )


def _load_directory(directory: ModelPath, folds: Sequence[int | str] | None, checkpoint: str) -> Model:
    for name in ("plans.json", "dataset.json"):
        if not (directory / name).exists():
            raise UserError(f"{directory} has no {name}. Pass the directory that contains it and fold_0 or fold_all.")
    try:
        if (marker := directory / EXPORT_MARKER_FILE).exists() and read_model_json(marker)["format"] > EXPORT_FORMAT:
            raise UserError(f"{directory} was exported by a later nnunet-ext. Upgrade to run it.")
        checkpoints, digests = _read_checkpoints(find_fold_checkpoints(directory, folds, checkpoint))
        plans = PlansManager({**read_model_json(directory / "plans.json")})
        dataset = DatasetJson(read_model_json(directory / "dataset.json"), directory / "dataset.json")
        name = next(iter(checkpoints.values()))["init_args"]["configuration"]
        configuration = plans.get_configuration(name)
        validate_plan_names(plans.plans, configuration.configuration, directory / "plans.json")
        validate_prediction_plans(plans.plans, name, len(dataset.channels))
        _ = dataset.labels, dataset.file_ending, dataset.lung_mask_channel  # Validated once, and not for every scan.
        labels = LabelManager(dataset.content["labels"], dataset.content.get("regions_class_order"))
        _validate_fold_settings(directory, checkpoints)
        is_final = get_checkpoint_name(checkpoint) == FINAL_CHECKPOINT
        facts = load_fold_metadata(directory, digests, is_final, dataset, get_input_settings(plans.plans, name))
        steps = load_postprocessing(directory, digests, is_final)
        return Model(directory, plans, configuration, dataset, labels, checkpoint, checkpoints, steps, digests, facts)
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
        raise UserError(
            f"The JSON files in {directory} do not describe an nnU-Net model ({type(error).__name__}: {error}). "
            "Restore them from the training run."
        ) from error


def _read_checkpoints(files: dict[str, ModelPath]) -> tuple[dict[str, InferenceCheckpoint], dict[str, str]]:
    """Return the checkpoints and their digests by fold. One is hashed while the next is read."""
    checkpoints, digests = {}, {}
    with ThreadPoolExecutor(2) as pool:
        for fold, file in files.items():
            checkpoints[fold] = read_checkpoint(file)
            digests[fold] = pool.submit(compute_state_digest, checkpoints[fold]["network_weights"])
    return checkpoints, {fold: digest.result() for fold, digest in digests.items()}


def _validate_fold_settings(directory: ModelPath, checkpoints: dict[str, InferenceCheckpoint]) -> None:
    """Compare the plans in the checkpoints, since each training overwrites the plans.json that all folds share."""
    (first_fold, first), *others = checkpoints.items()
    for fold, other in others:
        if changes := Provenance(first["input_settings"]).find_changes(other["input_settings"]):
            raise UserError(
                f"Folds {first_fold} and {fold} of {directory} were trained with different "
                f"{format_truncated_list(changes)}. Train the older one again, or choose the newer folds (-f)."
            )
