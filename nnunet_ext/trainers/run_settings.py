"""The effect of the class attributes that a name's suffixes set, for ``ExtTrainer`` and the baseline alike."""

import math
from enum import IntEnum
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.data.seeded_loader import seed_generators

_STEPS_PER_VALIDATION_BATCH = 5  # nnU-Net validates on 50 batches for every 250 steps.


class RandomStream(IntEnum):
    """The independent streams of random numbers that derive from a run's seed."""

    TRAINING, VALIDATION, INITIALIZATION, DROPOUT = range(4)


def apply_class_settings(trainer: nnUNetTrainer) -> None:
    """Make ``steps`` and ``peak_learning_rate`` override the values that any ``__init__`` has set."""
    trainer.epoch_length = trainer.num_iterations_per_epoch
    if trainer.steps is not None:
        trainer.num_epochs = math.ceil(trainer.steps / trainer.epoch_length)
    if trainer.peak_learning_rate is not None:
        trainer.initial_lr = trainer.peak_learning_rate


def shorten_last_epoch(trainer: nnUNetTrainer) -> None:
    """Limit the current epoch, and its validation, to the remaining steps."""
    remaining_steps = trainer.count_steps() - trainer.current_epoch * trainer.epoch_length
    if remaining_steps < trainer.epoch_length:
        trainer.num_iterations_per_epoch = remaining_steps
        trainer.num_val_iterations_per_epoch = math.ceil(remaining_steps / _STEPS_PER_VALIDATION_BATCH)


def disable_mirroring(trainer: nnUNetTrainer, augmentation_settings: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return nnU-Net's ``augmentation_settings`` without mirror axes, and disable mirroring in inference too."""
    trainer.inference_allowed_mirroring_axes = None
    return *augmentation_settings[:-1], None


def seed_initialization(trainer: nnUNetTrainer) -> None:
    """Seed the initial weights, which are the same on all ranks."""
    if trainer.seed is not None:
        seed_generators(trainer.seed, RandomStream.INITIALIZATION)


def seed_step(trainer: nnUNetTrainer) -> None:
    """Make dropout depend only on the seed, rank and step, whatever the loader and wherever the run was resumed."""
    if trainer.seed is not None:
        seed_generators(trainer.seed, RandomStream.DROPOUT, trainer.rank, trainer.step)
