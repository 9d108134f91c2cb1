"""Connects a trainer to the seeded loaders of ``trainers.data``."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.formats.plans import get_intensity_properties, get_windowed_channels
from nnunet_ext.trainers.data import seeded_loader
from nnunet_ext.trainers.data.patch_loader import optimize_dataloader
from nnunet_ext.trainers.data.seeded_loader import SeededBatchIterator
from nnunet_ext.trainers.data.transform_config import configure_transforms
from nnunet_ext.trainers.distributed import get_world_size
from nnunet_ext.trainers.papers import Augmentation
from nnunet_ext.trainers.run_settings import RandomStream
from nnunet_ext.upstream.dataloading import create_upstream_loaders
from nnunet_ext.utils.files import read_json


def create_dataloaders(
    trainer: nnUNetTrainer,
    get_upstream_dataloaders: Callable[[], Any],
    *,
    optimize: bool,
    augmentation: Augmentation = "nnU-Net's",
    lung_mask_channel: int | None = None,
) -> tuple[SeededBatchIterator, SeededBatchIterator]:
    """Return the training and validation batches from the current step on. ``optimize`` selects our fast loader."""
    training, validation = create_upstream_loaders(get_upstream_dataloaders)
    configure_transforms(training.transforms, augmentation, _get_window_statistics(trainer), lung_mask_channel)
    seed = secrets.randbelow(2**31) if trainer.seed is None else trainer.seed
    worker_count = seeded_loader.get_worker_count(trainer.device, get_world_size())

    def create_iterator(loader: Any, stream: RandomStream, indices: range, worker_count: int) -> SeededBatchIterator:
        loader = optimize_dataloader(loader) if optimize else loader
        return SeededBatchIterator(loader, (seed, stream, trainer.rank), indices, worker_count, trainer.device)

    batches_per_epoch = trainer.num_val_iterations_per_epoch
    validation_indices = range(trainer.current_epoch * batches_per_epoch, trainer.num_epochs * batches_per_epoch)
    return (
        create_iterator(training, RandomStream.TRAINING, range(trainer.step, trainer.count_steps()), worker_count),
        create_iterator(validation, RandomStream.VALIDATION, validation_indices, worker_count // 2),
    )


def list_seeded_dataloaders(trainer: nnUNetTrainer) -> list[SeededBatchIterator]:
    """Return the trainer's loaders that are seeded. An unseeded baseline or a subclass may have others."""
    loaders = (trainer.dataloader_train, trainer.dataloader_val)
    return [loader for loader in loaders if isinstance(loader, SeededBatchIterator)]


def close_dataloaders(trainer: nnUNetTrainer) -> None:
    """Stop the workers of the seeded loaders."""
    for loader in list_seeded_dataloaders(trainer):
        loader.close()


def _get_window_statistics(trainer: nnUNetTrainer) -> dict[int, tuple[float, float]]:
    """Return the foreground's normalized mean and standard deviation in each channel that a recipe maps to [0, 1]."""
    plans, statistics = trainer.plans_manager.plans, {}
    for channel in get_windowed_channels(plans, trainer.configuration_name):
        fingerprint = read_json(Path(trainer.preprocessed_dataset_folder_base, "dataset_fingerprint.json"))
        window, actual = (get_intensity_properties(source)[str(channel)] for source in (plans, fingerprint))
        statistics[channel] = (actual["mean"] - window["mean"]) / window["std"], (actual["std"] or 1) / window["std"]
    return statistics
