"""Decides whether the existing folds of a run may be reused in a benchmark."""

from collections.abc import Sequence

from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.training_task import TrainingTask
from nnunet_ext.formats.fold_record import FoldRecord
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from nnunet_ext.utils.errors import UserError

_CODE_SOURCE = "trainer code"
_OTHER_REVISION = (
    "Trained wholly or partly by another revision of the trainer, which trained differently: {}. A difference may come "
    "from that and not from the method."
)
_UNVERIFIED_CODE = "The trainer's code could not be compared with the code that trained these rows: {}."


def validate_run(dataset: BenchmarkDataset, tasks: Sequence[TrainingTask]) -> list[str]:
    """Reject the folds of one run if they are stale or would be inconsistent. Return format strings of caveats."""
    model_directory = tasks[0].model_directory
    if not any(map(list_checkpoints, model_directory.glob("fold_*/"))):
        return []
    identity, revisions, caveats = dataset.get_trainer_identity(model_directory), set(), set()
    for task in tasks:
        if not (provenance := dataset.get_fold_provenance(task.target, task.pretrained_weights)):
            return []
        provenance.validate_current()
        record = provenance.load_record()
        recorded = set(record.facts.revisions) if record else set()
        installed = {identity.get("revision")} if task.state in ("train", "resume") else set()
        revisions.add(frozenset(recorded | installed))
        if record and not identity and _CODE_SOURCE in record.sources:
            raise UserError(
                f"The trainer of {model_directory} cannot be loaded, so its code cannot be compared with the code that "
                "trained it. Fix it, or add its directory to nnUNet_extTrainer; or score the folds with evaluate."
            )
        if record and (not identity or (identity.get("trainer_code") and not _has_original_code(record))):
            caveats.add(_UNVERIFIED_CODE)
    if len(revisions) > 1:
        raise UserError(
            f"The folds of {model_directory} would be of different revisions of their trainer. Move that directory to "
            "train all again, or report only on folds of one revision (-f)."
        )
    if identity and revisions != {frozenset([identity["revision"]])}:
        caveats.add(_OTHER_REVISION)
    return sorted(caveats)


def validate_cascade(dataset: BenchmarkDataset, first_stage: ModelName, configuration: str) -> None:
    """Reject a cascade whose ``first_stage`` is stale, or has not predicted every case for ``configuration``."""
    stage, directory = first_stage.configuration, dataset.results_directory / str(first_stage)
    if len(list(directory.glob(f"predicted_next_stage/{configuration}/*"))) < len(dataset.masks):
        raise UserError(f"A cascade needs every fold of its first stage. Benchmark the configuration {stage} first.")
    for provenance in filter(None, map(dataset.get_fold_provenance, directory.glob("fold_*/"))):
        provenance.validate_current()


def _has_original_code(record: FoldRecord) -> bool:
    """Return whether the trainer's code was recorded when training started, as opposed to later or never."""
    return _CODE_SOURCE in record.sources and record.format > 1 and record.facts.started is not None
