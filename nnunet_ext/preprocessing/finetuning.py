"""Preparing a dataset for the fine-tuning of a trained model."""

import hashlib
import json
import logging
import zipfile
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_ext.formats.fold_record import FOLD_RECORD_FILE, read_fold_record
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY, Plans
from nnunet_ext.preprocessing.dataset import PreprocessingResult
from nnunet_ext.preprocessing.preprocessed_directory import PreprocessedDirectory
from nnunet_ext.trainers.name_parser import PREFIX, TrainerName, split_suffixes
from nnunet_ext.upstream.checkpoints import save_checkpoint_data
from nnunet_ext.upstream.planner import DEFAULT_PLANS
from nnunet_ext.upstream.preprocessing_components import get_default_normalization
from nnunet_ext.utils.errors import UserError

logger = logging.getLogger(__name__)


class TrainedModel(Protocol):
    """The attributes that fine-tuning needs from the result of ``nnunet_ext.load_model``."""

    @property
    def directory(self) -> Path | zipfile.Path: ...
    @property
    def plans(self) -> PlansManager: ...
    @property
    def configuration(self) -> ConfigurationManager: ...
    @property
    def configuration_name(self) -> str: ...
    @property
    def trainer_name(self) -> str: ...
    @property
    def weights(self) -> Sequence[Mapping[str, torch.Tensor]]: ...
    @property
    def weight_digests(self) -> Mapping[str, str]: ...


def prepare_finetuning(
    dataset: int | str, model: TrainedModel, configurations: Sequence[str] = (), *, threads: int | None = None
) -> PreprocessingResult:
    """Preprocess a dataset with a model's plans, and store the weights of its first fold for ``-pretrained_weights``.

    Args:
        dataset: The ID or the name of a dataset in ``nnUNet_raw``.
        model: The result of ``nnunet_ext.load_model``.
        configurations: Empty, or only the model's configuration.
        threads: The number of cases in memory at a time. By default, one for each CPU core, and at most 8.

    Returns:
        The plans, the configuration, the trainer and the checkpoint with which to fine-tune.

    Raises:
        UserError: If the dataset is invalid or does not fit the model, or the model is the second stage of a cascade.
    """
    name, channel_count = model.configuration_name, len(model.configuration.normalization_schemes)
    if set(configurations) - {name}:
        raise UserError(f"The model is for {name}, and its weights fit no other configuration. Omit -c.")
    if model.configuration.previous_stage_name:
        raise UserError("The model is the second stage of a cascade. Start from its first stage, or from a 3d_fullres.")
    if Path(name).name != name:
        raise UserError(
            f"The model's configuration {name} cannot name a directory. Get the model from its author again."
        )
    directory = PreprocessedDirectory(dataset, threads)
    if len(directory.raw.channels) != channel_count:
        raise UserError(
            f"The model takes {channel_count} channel(s) and {directory.raw.directory} has "
            f"{len(directory.raw.channels)}, so its first layer would not fit. Use a model or dataset with as many."
        )

    plans_digest = hashlib.sha256(json.dumps([model.plans.plans, name], sort_keys=True).encode()).hexdigest()
    plans_name = f"{DEFAULT_PLANS}_like_{plans_digest[:8]}"
    directory.load_or_create_plans(plans_name, lambda: _create_model_plans(model, plans_name, directory))
    directory.preprocess_configurations(plans_name, [name])

    # nnU-Net can open neither a zip nor, without CUDA, a checkpoint that was saved from a GPU.
    fold, weights_digest = next(iter(model.weight_digests.items()))
    stem = directory.path.resolve() / f"pretrained_{weights_digest[:8]}"
    weights = save_checkpoint_data({"network_weights": dict(model.weights[0])}, stem)
    fold_directory = model.directory / f"fold_{fold}"
    if isinstance(fold_directory, Path) and (record := read_fold_record(fold_directory)):
        record.write(weights.with_suffix(f".{FOLD_RECORD_FILE}"))  # It tells benchmark which cases the weights saw.
    return PreprocessingResult(directory.path, plans_name, [name], get_finetuning_trainer(model.trainer_name), weights)


def get_finetuning_trainer(trainer_name: str) -> str:
    """Return the trainer with the same network and the fine-tuning schedule. ``Fast`` replaces nnU-Net's default."""
    name = split_suffixes(trainer_name)
    if name.stem == f"{PREFIX}NoMirroring":
        name = TrainerName("Fast", mirroring=False)
    elif name.stem == PREFIX:
        name = replace(name, network="Fast")
    return str(replace(name, finetune=True, length=None, seed=None, learning_rate=None))


def _create_model_plans(model: TrainedModel, name: str, directory: PreprocessedDirectory) -> Plans:
    """Return plans with the model's grid and network, and its normalization of each channel that suits the data."""
    fingerprint, configuration = directory.fingerprint, deepcopy(model.configuration.configuration)
    singleton_axes = {axis for axis in range(3) if all(shape[axis] == 1 for shape in fingerprint["shapes_after_crop"])}
    if singleton_axes & set(model.plans.transpose_forward[-len(configuration["patch_size"]) :]):
        raise UserError(f"{directory.raw.directory} contains single slices, which the model crosses. Use a 2d model.")
    for key in ("inherits_from", "next_stage"):
        configuration.pop(key, None)
    configuration["data_identifier"] = f"{name}_{model.configuration_name}"

    intensities = deepcopy(model.plans.foreground_intensity_properties_per_channel)
    for channel, channel_name in enumerate(directory.raw.channels):
        scheme = get_default_normalization(channel_name)
        trained, current = intensities[str(channel)], fingerprint[INTENSITY_PROPERTIES_KEY][str(channel)]
        is_in_window = trained["percentile_00_5"] <= current["median"] <= trained["percentile_99_5"]
        if scheme != configuration["normalization_schemes"][channel]:
            reason = f"the model uses {configuration['normalization_schemes'][channel]}"
            configuration["normalization_schemes"][channel] = scheme
            configuration["use_mask_for_norm"][channel] = False
        elif scheme == "CTNormalization" and not is_in_window:
            reason = "the model's window would erase the foreground"
        else:
            continue
        intensities[str(channel)] = current
        logger.warning("Channel %d (%s) gets a %s of its own: %s.", channel, channel_name, scheme, reason)
    return model.plans.plans | {
        "dataset_name": directory.path.name,
        "plans_name": name,
        "image_reader_writer": directory.reader,
        "configurations": {model.configuration_name: configuration},
        INTENSITY_PROPERTIES_KEY: intensities,
    }
