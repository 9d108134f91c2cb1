"""The baseline: nnU-Net's own training, with only the changes that the suffixes of a name ask for."""

from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.datasets.training_setup import prepare_dataset, resolve_split
from nnunet_ext.formats.case_list import strip_case_list
from nnunet_ext.formats.plans import get_windowed_channels
from nnunet_ext.trainers import run_settings
from nnunet_ext.trainers.callbacks.cpu_threads import create_thread_callbacks
from nnunet_ext.trainers.callbacks.interface import CallbackList
from nnunet_ext.trainers.callbacks.metrics_logger import LossCsvLogger
from nnunet_ext.trainers.callbacks.progress_bar import ProgressBar
from nnunet_ext.trainers.callbacks.provenance import ProvenanceRecorder
from nnunet_ext.trainers.dataloaders import close_dataloaders, create_dataloaders
from nnunet_ext.trainers.distributed import get_rank
from nnunet_ext.trainers.optimizers import apply_rate_suffixes
from nnunet_ext.upstream.training import advance_poly_scheduler


class BaselineTrainer(nnUNetTrainer):
    """Precedes any subclass of ``nnUNetTrainer`` in a list of bases, and keeps its step, loop and checkpoints.

    nnU-Net's polynomial decay is evaluated at every step, since a short run has too few epochs. The attributes are
    those of ``ExtTrainer``.
    """

    steps: int | None = None
    seed: int | None = None
    mirroring = True
    finetune = False
    peak_learning_rate: float | None = None

    # nnU-Net stores the arguments that this signature names, so it must be the parent's.
    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        super().__init__(plans, configuration, fold, strip_case_list(dataset_json), device)
        self.step, self.rank, self.provenance = 0, get_rank(), ProvenanceRecorder()
        self.callbacks = CallbackList(LossCsvLogger(), ProgressBar(), *create_thread_callbacks(self))
        run_settings.apply_class_settings(self)

    def count_steps(self) -> int:
        """Return the length of the run."""
        return self.steps or self.num_epochs * self.epoch_length

    def initialize(self) -> None:
        prepare_dataset(self.plans_manager.plans, self.configuration_name)
        run_settings.apply_class_settings(self)
        run_settings.seed_initialization(self)
        super().initialize()

    def do_split(self) -> tuple[list[str], list[str]]:
        return resolve_split(Path(self.preprocessed_dataset_folder), self.fold, super().do_split)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        settings = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        return settings if self.mirroring else run_settings.disable_mirroring(self, settings)

    def get_dataloaders(self) -> tuple[Any, Any]:
        if self.seed is None and not get_windowed_channels(self.plans_manager.plans, self.configuration_name):
            return super().get_dataloaders()
        return create_dataloaders(self, super().get_dataloaders, optimize=False)

    def _shutdown_dataloaders(self) -> None:
        close_dataloaders(self)
        super()._shutdown_dataloaders()

    def run_training(self) -> None:
        self.provenance.on_run_start(self)
        try:
            super().run_training()
        finally:
            self.callbacks.call_hook("on_run_end", self)
            close_dataloaders(self)

    def on_train_start(self) -> None:
        self.provenance.on_train_start(self)
        self.step = min(self.current_epoch * self.epoch_length, self.count_steps())
        super().on_train_start()
        self.callbacks.call_hook("on_train_start", self)

    def on_train_epoch_start(self) -> None:
        run_settings.shorten_last_epoch(self)
        super().on_train_epoch_start()
        scheduled_rate = self.optimizer.param_groups[0]["lr"]
        with apply_rate_suffixes(self, self.step):
            if (learning_rate := self.optimizer.param_groups[0]["lr"]) != scheduled_rate:
                self.print_to_log_file(
                    f"With the suffixes of the trainer's name, the learning rate is {learning_rate:.5g}"
                )
                self.logger.get_value("lrs", step=None)[-1] = learning_rate

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        advance_poly_scheduler(self)
        run_settings.seed_step(self)
        with apply_rate_suffixes(self, self.step):
            learning_rate, outputs = self.optimizer.param_groups[0]["lr"], super().train_step(batch)
        self.callbacks.end_step(self, outputs["loss"], learning_rate)
        return outputs

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        self.callbacks.flush_results(self)
        super().on_train_epoch_end(train_outputs)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        super().perform_actual_validation(save_probabilities)
        self.provenance.on_validation_end(self)

    def load_checkpoint(self, checkpoint: Any) -> None:
        super().load_checkpoint(checkpoint)
        self.my_init_kwargs["dataset_json"] = self.dataset_json  # An old checkpoint's copy lists the case names.
        self.provenance.on_checkpoint_load(self, None if isinstance(checkpoint, dict) else checkpoint)
