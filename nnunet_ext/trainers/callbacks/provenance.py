"""Records the inputs of a fold, and rejects a run whose inputs differ from the recorded ones."""

from pathlib import Path

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.datasets.fold_provenance import FoldProvenance
from nnunet_ext.datasets.training_setup import find_raw_directory
from nnunet_ext.formats.case_list import read_case_list
from nnunet_ext.formats.digests import get_voxel_digest
from nnunet_ext.formats.fold_record import ALL_FOLD, FOLD_RECORD_FILE, FoldRecord, read_fold_record, record_validation
from nnunet_ext.formats.splits import find_leaked_cases
from nnunet_ext.trainers.distributed import run_on_rank_zero
from nnunet_ext.trainers.trainer_identity import TrainerIdentity, get_trainer_identity, has_custom_split
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT, get_checkpoint_name
from nnunet_ext.upstream.training import find_pretrained_checkpoint
from nnunet_ext.utils.errors import UserError, format_truncated_list

Split = tuple[list[str], list[str]]


class ProvenanceRecorder:
    """The trainer calls these hooks on all ranks: ``do_split`` is a collective, and all must see an error.

    ``is_resumed`` says that the weights are from this fold, and ``has_weights`` that they are resumed or pretrained.
    """

    def __init__(self) -> None:
        self.is_resumed = self.has_weights = False
        self._has_final_weights = True
        self._identity: TrainerIdentity | None = None

    def on_run_start(self, trainer: nnUNetTrainer) -> None:
        self.has_weights = trainer.was_initialized  # nnU-Net builds the network early only to load weights.

    def on_checkpoint_load(self, trainer: nnUNetTrainer, checkpoint: object) -> None:
        """Check ``--c`` and ``--val``. A finished fold may be validated on masks that have been corrected since."""
        self.is_resumed = self.has_weights = True
        self._has_final_weights = get_checkpoint_name(Path(str(checkpoint)).name) == FINAL_CHECKPOINT
        split = trainer.do_split()
        run_on_rank_zero(lambda: self._create_provenance(trainer, split).validate_resume())

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        if trainer.finetune and not self.has_weights:
            raise UserError(
                f"{type(trainer).__name__} has no weights to start from, and its learning rate is too low to train "
                "from scratch. Pass a checkpoint (-pretrained_weights), or remove _finetune from the name."
            )
        if not trainer.was_initialized:
            trainer.initialize()
        if trainer.current_epoch < trainer.num_epochs:
            split = trainer.do_split()
            run_on_rank_zero(lambda: self._record_start(trainer, split))
            self._has_final_weights = True

    def on_validation_end(self, trainer: nnUNetTrainer) -> None:
        if trainer.rank == 0 and self._has_final_weights:
            record_validation(Path(trainer.output_folder))

    def _record_start(self, trainer: nnUNetTrainer, split: Split) -> None:
        weights = find_pretrained_checkpoint() if self.has_weights and not self.is_resumed else None
        self._create_provenance(trainer, split, weights).record_start(self.is_resumed, self.has_weights)
        if weights and trainer.fold != ALL_FOLD:
            _validate_unseen_cases(trainer, weights)

    def _create_provenance(self, trainer: nnUNetTrainer, split: Split, weights: Path | None = None) -> FoldProvenance:
        plans, configuration = trainer.plans_manager.plans, trainer.configuration_name
        # --val_best asks again after the training, which may have changed the variables of the user's code.
        self._identity = self._identity or get_trainer_identity(type(trainer), plans, configuration)
        return FoldProvenance(
            Path(trainer.output_folder),
            plans,
            configuration,
            trainer.dataset_json,
            dict(zip(("train", "val"), split, strict=True)),
            pretrained_weights=weights,
            has_custom_split=has_custom_split(type(trainer)),
            **self._identity,
        )


def _validate_unseen_cases(trainer: nnUNetTrainer, weights: Path) -> None:
    """Reject pretrained ``weights`` whose record lists a validation case of this fold, or its patient, in training."""
    source = read_fold_record(weights.parent) or FoldRecord.read(weights.with_suffix(f".{FOLD_RECORD_FILE}"))
    if not source or not (record := read_fold_record(Path(trainer.output_folder))):
        return
    digests, directory = source.get_training_voxel_digests(), Path(trainer.preprocessed_dataset_folder_base)
    trained = [case for case, images in record.sources["images"].items() if get_voxel_digest(images[0]) in digests]
    patients = read_case_list(find_raw_directory(directory.name), directory).patients
    if leaked := find_leaked_cases({"train": trained, "val": record.sources["validation cases"]}, patients):
        raise UserError(
            f"-pretrained_weights {weights} was trained on the patients of {format_truncated_list(leaked)}, on which "
            f"fold {trainer.fold} validates. Choose a fold or weights without them, move those cases to the training "
            f"cases in splits_final.json, or train the fold {ALL_FOLD}."
        )
