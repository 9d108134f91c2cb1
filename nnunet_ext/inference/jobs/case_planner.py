"""What each case of a ``predict`` call needs, given the manifest and the current content of the files."""

from collections.abc import Sequence
from contextlib import nullcontext
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from nnunet_ext.inference.jobs.case_report import list_report_files
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.jobs.input_digests import compute_scan_digest
from nnunet_ext.inference.jobs.manifest import OutputManifest, is_corrupt_mask
from nnunet_ext.inference.jobs.migration import RecordMigrator
from nnunet_ext.inference.jobs.records import CaseRecord, PredictionInputs
from nnunet_ext.inference.scan_loader import read_scan
from nnunet_ext.utils.errors import UserError


class CaseAction(Enum):
    SKIP = auto()
    MEASURE = auto()
    """Keep the mask, and renew its measurements and pages."""
    PREDICT = auto()


class CasePlanner:
    """Writes nothing. ``updates`` collects the records that were migrated, or whose scans have moved."""

    def __init__(self, manifest: OutputManifest) -> None:
        self._manifest, self._directory = manifest, manifest.directory
        self._migrator = RecordMigrator(manifest.stages, manifest.settings)
        self.updates: list[CaseRecord] = []

    def plan_actions(self, cases: Sequence[Case]) -> dict[CaseAction, list[Case]]:
        """Group the cases by what they need. Raise if that would replace a file that must stay."""
        with self._directory.acquire_lock() if self._directory.metadata.exists() else nullcontext():
            self._manifest.validate_shared_files()
        groups: dict[CaseAction, list[Case]] = {action: [] for action in CaseAction}
        for case in cases:
            groups[self._plan_action(case)].append(case)
        return groups

    def find_current_mask(self, case: Case) -> Path | None:
        """Return the mask of ``case`` if it is an unmodified prediction from the current inputs."""
        record, current = self._load_state(case, self._manifest.read_record(case))
        if current and self._is_reusable(case, record, current) and self._manifest.is_current_prediction(record):
            return self._directory.path / str(record.mask)
        return None

    def _load_state(self, case: Case, record: CaseRecord) -> tuple[CaseRecord, PredictionInputs | None]:
        """Return the migrated record and, if there is a mask and the scan can be read, the current inputs."""
        if record.legacy and record.status != "failed":
            record = replace(record, files={name: [] for name in self._manifest.list_extra_files(case)})
        if not (mask := self._directory.path / self._manifest.get_mask_name(case, record)).exists():
            return record, None
        try:
            current = self._manifest.get_inputs(case, compute_scan_digest(case))
        except (UserError, OSError):  # The pipeline reports this error, and the mask stays.
            return record, None
        if record.legacy:
            first_stage = self._manifest.get_first_stage_path(case) if current.first_stage else None
            record = self._migrator.migrate_record(record, case, mask, first_stage, current)
        return record, current

    def _plan_action(self, case: Case) -> CaseAction:
        record, current = self._load_state(case, stored := self._manifest.read_record(case))
        action, mask_name = CaseAction.PREDICT, self._manifest.get_mask_name(case, record)
        if current:
            self._manifest.validate_same_scan(case, record, current)
            digest = self._directory.compute_digest(mask_name)
            is_known = digest in (record.mask_digest, *record.files.get(mask_name, ()))
            if self._is_reusable(case, record, current) and (is_known or self._validate_foreign_mask(case, mask_name)):
                status = "kept" if record.status == "failed" else record.status
                record = replace(record, source=str(case.source), status=status, error=None, detail=None)
                record = replace(record, mask=mask_name, inputs=record.inputs or PredictionInputs(current.scan))
                action = CaseAction.SKIP if self._has_current_report(record, digest) else CaseAction.MEASURE
        if action is CaseAction.MEASURE:
            self._directory.validate_replaceable(record.files.keys() & list_report_files(case.name), record.files)
        elif action is CaseAction.PREDICT and (current or not (self._directory.path / mask_name).exists()):
            self._manifest.validate_replaceable(case, record)
        if record != stored:
            self.updates.append(record)
        return action

    def _is_reusable(self, case: Case, record: CaseRecord, current: PredictionInputs) -> bool:
        lacks_probabilities = (
            self._manifest.settings.save_probabilities and not (self._directory.path / f"{case.name}.npz").exists()
        )
        if lacks_probabilities or record.status == "unfinished":
            return False
        if self._manifest.keep_existing:
            return record.inputs is None or record.inputs.scan == current.scan
        return record.inputs == current

    def _has_current_report(self, record: CaseRecord, mask_digest: str) -> bool:
        if record.mask_digest != mask_digest:
            return False
        if not self._manifest.reporter or (
            record.status != "kept" and not self._manifest.is_from_current_model(record)
        ):
            return True  # This call does not know the validation scores and the training data of another model.
        has_files = all((self._directory.path / name).exists() for name in list_report_files(record.case))
        return has_files and record.report_digest == self._manifest.reporter.digest

    def _validate_foreign_mask(self, case: Case, mask_name: str) -> bool:
        """Return whether the mask is readable. Raise if it is not on the scan's grid or has an unknown label."""
        if is_corrupt_mask(mask := self._directory.path / mask_name):
            return False
        try:
            scan = read_scan(case, self._manifest.models, check=False)
        except (UserError, OSError):  # Without the scan, the mask can be neither validated nor replaced.
            return True
        labels = self._manifest.models[0].dataset.labels
        if (value := scan.read_mask(mask).max()) > (maximum := max(*labels.values, labels.ignore or 0)):
            raise UserError(
                f"{mask} has the label {value}, and the model's highest is {maximum}. Choose another output directory "
                "(-o), or move that file away."
            )
        return True
