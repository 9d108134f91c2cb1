"""The records of a prediction directory, and the rules for replacing its files."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_image_file_digest
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.imaging.input_validation import CorruptFileError
from nnunet_ext.imaging.reading import read_mask
from nnunet_ext.inference.jobs.case_report import CaseReporter, list_report_files
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.jobs.input_digests import compute_model_digest, select_effective_settings
from nnunet_ext.inference.jobs.output_directory import PROFILES_FILE, OutputDirectory, is_mask_name, merge_digests
from nnunet_ext.inference.jobs.records import CaseRecord, FileDigests, PredictionInputs, create_record, read_record
from nnunet_ext.inference.jobs.summary_report import SUMMARY_FILES, write_summaries
from nnunet_ext.upstream.probability_files import PROBABILITY_SUFFIXES
from nnunet_ext.utils.digest_cache import store_digest
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import read_json, write_json

if TYPE_CHECKING:
    from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor

_MODEL_FILES = ("plans.json", "dataset.json")
_MODIFIED_NOTE = "The mask has been edited since the last call. Run predict again to measure it."


class OutputManifest:
    """One ``CaseRecord`` for each case. A case without a stored record has an empty one with the status ``failed``.

    Args:
        path: The output directory.
        ensemble: The models and settings of this call.
        reporter: What measures a mask and writes its pages, or None if this call writes only masks.
        previous_stage: The directory with the masks of a cascade's first stage, if that is not run.
        keep_existing: Whether any valid mask of the same scan is kept, whatever wrote it.
    """

    def __init__(
        self,
        path: Path,
        ensemble: "EnsemblePredictor",
        reporter: CaseReporter | None = None,
        previous_stage: Path | None = None,
        keep_existing: bool = False,
    ) -> None:
        self.directory, self.reporter = OutputDirectory(path), reporter
        self.models, self.settings = ensemble.models, ensemble.settings
        self._previous_stage, self.keep_existing = previous_stage, keep_existing
        self.stages = [predictor.model for predictors in ensemble.stages for predictor in predictors]
        self._run_inputs = PredictionInputs(
            "", compute_model_digest(self.stages), select_effective_settings(self.settings)
        )
        self.config_digest = compute_json_digest(msgspec.to_builtins(self._run_inputs))
        names = " + ".join(f"{model.plans.dataset_name}/{model.name}" for model in self.models)
        self.model_description = f"{names} ({str(self._run_inputs.model)[:6]})"
        self._upstream_arguments = path / "predict_from_raw_data_args.json"
        self._has_model_files = False

    def get_mask_name(self, case: Case, record: CaseRecord | None = None) -> str:
        """The extension is nnU-Net's for input that nnU-Net accepts, and otherwise ``.nii.gz``.

        The mask of ``record`` keeps its name if only the scan's format has changed.
        """
        if record and record.mask and self.is_from_current_model(record):
            return record.mask
        suffix = self.models[0].dataset.file_ending.lower()
        has_suffix = bool(case.channels) and case.source.name.lower().endswith(suffix)
        keeps_suffix = self.models[0].raster_suffix or (suffix in (".nii", ".nrrd", ".mha") and has_suffix)
        return f"{case.name}{suffix if keeps_suffix else '.nii.gz'}"

    def get_first_stage_path(self, case: Case) -> Path | None:
        return self._previous_stage and self._previous_stage / self.get_mask_name(case)

    def get_inputs(self, case: Case, scan_digest: str) -> PredictionInputs:
        """Return what a prediction of ``case`` by this call is made from."""
        first_stage = self.get_first_stage_path(case)
        digest = compute_image_file_digest(first_stage) if first_stage and first_stage.exists() else None
        return replace(self._run_inputs, scan=scan_digest, first_stage=digest)

    def read_record(self, case: Case) -> CaseRecord:
        file = self.directory.get_record_path(case.name)
        return read_record(file) if file.exists() else create_record(case, "failed")

    def is_current_prediction(self, record: CaseRecord) -> bool:
        """Return whether the mask of ``record`` is an unmodified prediction of this call's model."""
        return self.is_from_current_model(record) and self._is_own_mask(record)

    def _is_own_mask(self, record: CaseRecord) -> bool:
        return record.mask is not None and self.directory.is_unmodified(record.mask, record.files)

    def update_records(self, updates: Sequence[CaseRecord], source: Path | None, cases: Sequence[Case]) -> None:
        """Store ``updates``, and delete the failures below ``source`` that are not among ``cases``."""
        names = {case.name for case in cases}
        with self.directory.acquire_lock():
            self.directory.write_shared_digests(self._read_shared_digests())
            for record in updates:
                self._write_record(record)
            for path in self.directory.list_record_paths():
                if source and path.stem not in names:
                    record = read_record(path)
                    if record.status == "failed" and not record.files and Path(record.source).is_relative_to(source):
                        path.unlink(missing_ok=True)

    def commit_case(self, case: Case, staging: Path, record: CaseRecord) -> None:
        """Move the files of ``case`` from ``staging`` to the output directory, and store ``record``.

        ``record.files`` lists the staged files. If the mask is not among them, the case's other files stay.
        """
        staged = record.files
        with self.directory.acquire_lock():
            previous = self.read_record(case)
            if record.mask in staged:
                assert record.inputs
                self.validate_same_scan(case, previous, record.inputs)  # Anything may have changed since planning.
                self.validate_replaceable(case, previous)
                names = {*staged, *previous.files, *self.list_extra_files(case)}
                interim = replace(record, status="unfinished", volumes=[], lesions=[], report_digest=None)
                if not previous.inputs or previous.inputs.scan != record.inputs.scan:
                    self.directory.move_to_archive(names, {})  # The results of another scan are not outdated.
            else:
                names, interim = {*staged, *(() if self.reporter else list_report_files(case.name))}, previous
            self.directory.move_to_archive(names, merged := merge_digests(previous.files, staged))
            self._replace_model_files()
            shared = self.directory.read_shared_digests()
            for name in SUMMARY_FILES:
                if (self.directory.path / name).exists() and self.directory.is_unmodified(name, shared):
                    (self.directory.path / name).unlink()
            self._write_record(replace(interim, files=merged))
            self.directory.move_staged_files(staging, names)
            if record.mask in staged:
                store_digest("image", [self.directory.path / record.mask], staged[record.mask][0])
            retained = {name: digests for name, digests in previous.files.items() if name not in names}
            self._write_record(replace(record, files=retained | staged))

    def record_failure(self, case: Case, message: str, detail: str) -> None:
        """A previous result and its record stay."""
        with self.directory.acquire_lock():
            record = self.read_record(case)
            if record.status == "failed" or not (self.directory.path / self.get_mask_name(case, record)).exists():
                fields = {"files": record.files, "inputs": record.inputs}
                self._write_record(create_record(case, "failed", error=message, detail=detail, **fields))
            elif not self._is_other_source(case, Path(record.source)):
                self._write_record(replace(record, error=message, detail=detail))

    def write_summaries(self) -> list[CaseRecord]:
        """Write the tables and the page from the records of all calls, and return those records as they are shown."""
        with self.directory.acquire_lock(), self.directory.create_staging() as staging:
            if records := list(filter(None, map(self._resolve_status, self.directory.read_records()))):
                write_summaries(staging, records, self.models[0].dataset.labels.structures)
                self.directory.replace_shared_files(staging)
        return records

    def _resolve_status(self, record: CaseRecord) -> CaseRecord | None:
        """Account for what has happened to the mask since ``record`` was written. Return None if it was deleted."""
        legacy = record.legacy
        is_modified = bool(legacy and legacy.mask and legacy.checked not in (None, legacy.mask))
        if record.mask and record.status != "unfinished":
            if not (self.directory.path / record.mask).exists():
                return None
            is_modified = self.directory.compute_digest(record.mask) != record.mask_digest
        if is_modified:
            record = replace(record, status="kept", note=_MODIFIED_NOTE, volumes=[], lesions=[], report_digest=None)
        if record.status == "kept":
            record = replace(record, model=None)
        return replace(record, status="outdated") if record.error and record.status != "failed" else record

    def is_from_current_model(self, record: CaseRecord) -> bool:
        return record.inputs is not None and record.inputs.model == self._run_inputs.model

    def validate_same_scan(self, case: Case, record: CaseRecord, current: PredictionInputs) -> None:
        """Reject a scan whose name is taken by the mask of a different scan that still exists at another path."""
        source = Path(record.source) if record.status != "failed" else None
        if source is None and self._upstream_input and case.channels:
            source = self._upstream_input / case.source.name
        mask = self.directory.path / self.get_mask_name(case, record)
        if not source or (record.inputs and record.inputs.scan == current.scan) or not mask.exists():
            return
        if not self._is_other_source(case, source):
            return
        # Without a recorded digest, only the other file can tell. The name of a series is derived from its UIDs.
        if record.inputs or (
            case.channels and compute_image_file_digest(source) != compute_image_file_digest(case.source)
        ):
            raise UserError(
                f"{mask} is the mask of another scan of the same name, not of {case.source}. Choose another output "
                "directory (-o), or rename this scan."
            )

    @staticmethod
    def _is_other_source(case: Case, source: Path) -> bool:
        return source.exists() and not (case.source.exists() and source.samefile(case.source))

    @cached_property
    def _upstream_input(self) -> Path | None:
        """The input directory of nnUNetv2_predict, if that wrote to this directory."""
        file = self._upstream_arguments
        source = read_json(file).get("list_of_lists_or_source_folder") if file.exists() else None
        return Path(source) if isinstance(source, str) and os.path.isabs(source) else None

    def list_extra_files(self, case: Case) -> list[str]:
        """The files that a prediction may have besides its mask."""
        probabilities = [f"{case.name}{suffix}" for suffix in PROBABILITY_SUFFIXES]
        names = [*list_report_files(case.name), f"dicom_seg/{case.name}.dcm", *probabilities]
        return [name for name in names if os.path.exists(self.directory.path / name)]

    def validate_replaceable(self, case: Case, record: CaseRecord) -> None:
        """Besides unmodified results, a truncated prediction and nnUNetv2_predict's probabilities may be replaced."""
        mask_name, has_upstream = self.get_mask_name(case, record), self._upstream_arguments.exists()
        extras = self.list_extra_files(case)
        recorded: FileDigests = {name: [] for name in extras if has_upstream and "/" not in name} | record.files
        is_prediction = self.keep_existing or has_upstream or record.model is not None
        mask = self.directory.path / mask_name
        if is_prediction and mask.exists() and not self._is_own_mask(record) and is_corrupt_mask(mask):
            recorded[mask_name] = []
        self.directory.validate_replaceable(dict.fromkeys([mask_name, *extras, *record.files]), recorded)

    def validate_shared_files(self) -> None:
        """Reject a directory with edited or foreign tables, or whose masks have other labels than the model."""
        path = self.directory.path
        self.directory.validate_replaceable(SUMMARY_FILES, self._read_shared_digests())
        if not self.directory.metadata.exists() and not self._upstream_arguments.exists():
            self.directory.validate_replaceable(_MODEL_FILES, {})
        if (path / "dataset.json").exists():
            stored, expected = (
                {name.casefold(): values for name, values in dataset.labels.structures.items()}
                for dataset in (DatasetJson.read(path / "dataset.json"), self.models[0].dataset)
            )
            if stored != expected and self._has_masks():
                raise UserError(
                    f"{path} contains masks with the labels {format_truncated_list(stored.items())}, and the model "
                    f"has {format_truncated_list(expected.items())}. Choose another output directory (-o)."
                )

    def _read_shared_digests(self) -> FileDigests:
        """Formats 1 and 2 recorded no digests of the summaries."""
        recorded = self.directory.read_shared_digests()
        is_legacy = not recorded and any(record.legacy for record in self.directory.read_records())
        return {name: [] for name in SUMMARY_FILES} if is_legacy else recorded

    def _has_masks(self) -> bool:
        return any(map(is_mask_name, os.listdir(self.directory.path)))

    def _replace_model_files(self) -> None:
        """nnUNetv2_ensemble, nnUNetv2_apply_postprocessing and ``evaluate`` read these from the masks' directory."""
        if self._has_model_files:
            return
        self.validate_shared_files()
        model, keeps_files = self.models[0], self.keep_existing and self._has_masks()
        with self.directory.create_staging() as staging:
            contents = (model.plans.plans, model.dataset.get_shareable_content())
            for name, content in zip(_MODEL_FILES, contents, strict=True):
                if not (keeps_files and (self.directory.path / name).exists()):
                    write_json(staging / name, content)
            self.directory.replace_shared_files(staging)
        if self.reporter:
            write_json(self.directory.metadata / PROFILES_FILE, msgspec.to_builtins(self.reporter.context.profiles))
        self._has_model_files = True

    def _write_record(self, record: CaseRecord) -> None:
        record.write(self.directory.get_record_path(record.case))


def is_corrupt_mask(mask: Path) -> bool:
    try:
        read_mask(mask)
    except CorruptFileError:
        return True
    return False
