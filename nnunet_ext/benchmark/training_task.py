"""The task that trains and validates one fold through ``nnUNetv2_train``."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.resource_usage import record_peak_memory
from nnunet_ext.benchmark.tasks import Task
from nnunet_ext.datasets.fold_provenance import record_final_weights
from nnunet_ext.evaluation.probabilities import get_probability_path
from nnunet_ext.formats.case_files import list_masks
from nnunet_ext.formats.fold_record import is_validation_current, record_validation
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.trainers.safeguards import lock_directory, validate_plans_unchanged
from nnunet_ext.upstream.checkpoint_files import find_checkpoint, list_checkpoints
from nnunet_ext.upstream.training_command import TrainingCommand, TrainingMode
from nnunet_ext.upstream.training_logs import TrainingLog
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import create_staging_directory, read_json


@dataclass(frozen=True)
class TrainingTask(Task):
    model_directory: Path
    fold: str
    gpu_count: int
    npz: bool
    pretrained_weights: Path | None = None

    @property
    def target(self) -> Path:
        return self.model_directory / f"fold_{self.fold}"

    @property
    def state(self) -> TrainingMode | Literal["done"]:
        """The next thing to do."""
        validation = self.target / "validation"
        if not find_checkpoint(self.target):
            return "resume" if list_checkpoints(self.target) else "train"
        if not (validation / "summary.json").exists():
            return "validate"
        if self.npz and not all(get_probability_path(path).exists() for path in list_masks(validation).values()):
            return "validate"
        if (is_current := is_validation_current(self.target)) is None:  # The fold was trained without nnunet-ext.
            is_current = not TrainingLog(self.target).is_validation_pending
        return "done" if is_current else "validate"

    def is_done(self) -> bool:
        return self.state == "done"

    def run(self) -> None:
        from nnunet_ext.upstream.checkpoints import prepare_pretrained_checkpoint

        dataset, model = BenchmarkDataset(self.model_directory.parent.name), ModelName.parse(self.model_directory.name)
        device, command = self.select_device(), TrainingCommand(dataset.name, *model, self.fold)
        if pid := command.find_process():  # nnU-Net's own trainers hold no lock.
            raise UserError(f"Process {pid} is training {self.target}. Run the benchmark again when it has ended.")
        (lock := self.target / ".benchmark").mkdir(parents=True, exist_ok=True)
        with lock_directory(lock), create_staging_directory(lock) as temp_directory:
            if (state := self.state) == "done":
                return
            plans, dataset_json = (
                read_json(dataset.preprocessed_directory / f"{n}.json") for n in (model.plans, "dataset")
            )
            validate_plans_unchanged(self.model_directory, plans, dataset_json, model.configuration)
            weights = self.pretrained_weights if state == "train" else None
            if state == "train" and (provenance := dataset.get_fold_provenance(self.target, weights)):
                provenance.record_start(resumed=False, has_weights=bool(weights))  # for trainers that do not
            if state != "validate" and self.gpu_count == 1:  # With more, training runs in other processes.
                threading.Thread(target=record_peak_memory, args=(self.target, device), daemon=True).start()
            for stale in self.target.glob("validation/*.npz"):  # nnU-Net would leave them beside the new masks.
                stale.unlink()
            weights = weights and prepare_pretrained_checkpoint(weights, temp_directory)
            command.run(state, device.type, self.gpu_count, self.npz, weights)
            record_final_weights(self.target)
            record_validation(self.target)
