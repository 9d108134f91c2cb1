"""Prediction of many cases: the network runs in the calling thread, while others read, measure and write."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from nnunet_ext.inference.jobs.case_report import LARGE_SCAN_VOXELS, list_report_files
from nnunet_ext.inference.jobs.cases import Case, format_error
from nnunet_ext.inference.jobs.input_digests import compute_scan_digest, read_case
from nnunet_ext.inference.jobs.manifest import OutputManifest
from nnunet_ext.inference.jobs.records import CaseRecord, PredictionInputs, create_record
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan
from nnunet_ext.inference.scan_loader import Channel, Scan, read_scan
from nnunet_ext.upstream.probability_files import write_probabilities
from nnunet_ext.utils.cpu_count import get_cpu_count
from nnunet_ext.utils.errors import UserError

if TYPE_CHECKING:
    from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor, PreparedCase, SegmentationResult

logger = logging.getLogger(__name__)

_MAX_WORKER_COUNT = 4  # of readers, and of writers. A GPU segments a scan faster than one thread reads it.
_KEPT_NOTE = "The mask has been edited since it was predicted, or was written by another program."

PrefetchedCases = dict[str, Future[tuple[str, list[Channel]]]]
"""By case name, the result of ``read_case``."""


@dataclass(frozen=True)
class _LoadedCase:
    scan: Scan
    inputs: PredictionInputs
    prepared: "PreparedCase"


class Pipeline:
    """A case that fails is recorded in the manifest, and does not stop the others."""

    def __init__(self, ensemble: "EnsemblePredictor", manifest: OutputManifest, prefetched: PrefetchedCases) -> None:
        self._ensemble, self._models, self._settings = ensemble, ensemble.models, ensemble.settings
        self._manifest, self._directory, self._prefetched = manifest, manifest.directory, prefetched
        self._worker_count = min(max(get_cpu_count() // 3, 1), _MAX_WORKER_COUNT)
        self.failures: dict[str, str] = {}

    def predict_cases(self, cases: Sequence[Case]) -> None:
        unread, reads, writes = deque(cases), deque[Future[_LoadedCase | None]](), deque[Future[None]]()
        readers, writers = ThreadPoolExecutor(self._worker_count), ThreadPoolExecutor(self._worker_count)

        def submit_reads(count: int) -> None:
            while unread and len(reads) < count:
                reads.append(readers.submit(self._run_step, self._read_case, unread.popleft()))

        def wait_for_writes(count: int) -> None:
            while len(writes) > count:
                writes.popleft().result()

        try:
            for index, case in enumerate(cases):
                submit_reads(1)
                if index == 0:
                    self._ensemble.warm_up()
                loaded = reads.popleft().result()
                is_large = loaded is not None and np.prod(loaded.scan.grid.size) > LARGE_SCAN_VOXELS
                submit_reads(0 if is_large else self._worker_count)
                result = loaded and self._run_step(self._predict_case, case, loaded, len(cases) - index)
                if loaded and result:
                    wait_for_writes(self._worker_count - 1)  # Masks must not accumulate behind a slow disk.
                    progress = f"{index + 1}/{len(cases)}"
                    writes.append(writers.submit(self._run_step, self._write_case, case, loaded, result, progress))
                del loaded, result
                if is_large:
                    wait_for_writes(0)
            wait_for_writes(0)
        finally:
            readers.shutdown(cancel_futures=True)
            writers.shutdown()

    def measure_cases(self, cases: Sequence[Case]) -> None:
        """Renew the records and reports of masks that stay."""
        executor = ThreadPoolExecutor(self._worker_count)
        try:
            list(executor.map(lambda case: self._run_step(self._measure_case, case), cases))
        finally:
            executor.shutdown(cancel_futures=True)

    def _run_step[Result](self, step: Callable[..., Result], case: Case, *arguments: Any) -> Result | None:
        """Return the result of ``step``, or record its failure and return None."""
        try:
            return step(case, *arguments)
        except Exception as error:
            first_stage, detail = self._manifest.get_first_stage_path(case), format_error(error)
            message = case.redact_paths(detail, self._directory.path, *([first_stage.parent] if first_stage else []))
            self.failures[case.name] = message
            logger.error("%s failed: %s", case.name, message)
            self._manifest.record_failure(case, message, detail)
            return None

    def _read_case(self, case: Case) -> _LoadedCase:
        if case.problem:
            raise UserError(case.problem)
        channels: list[Channel] | None
        if self._models[0].raster_suffix:
            digest, channels = compute_scan_digest(case), None
        else:
            digest, channels = (
                self._prefetched.pop(case.name).result() if case.name in self._prefetched else read_case(case)
            )
        inputs = self._manifest.get_inputs(case, digest)
        scan = read_scan(case, self._models, self._settings.check_hounsfield, channels=channels)
        first_stage = self._manifest.get_first_stage_path(case)
        previous_mask = scan.read_mask(first_stage) if first_stage else None
        return _LoadedCase(scan, inputs, self._ensemble.prepare_case(scan, previous_mask))

    def _predict_case(self, case: Case, loaded: _LoadedCase, remaining_count: int) -> "SegmentationResult":
        return self._ensemble.predict_case(loaded.prepared, self._directory.metadata, remaining_count)

    def _write_case(self, case: Case, loaded: _LoadedCase, result: "SegmentationResult", progress: str) -> None:
        scan, inputs = loaded.scan, loaded.inputs
        mask_name = self._manifest.get_mask_name(case, self._manifest.read_record(case))
        fields = {"model": self._manifest.model_description, "inputs": inputs, "agreement": result.agreement}
        record = create_record(case, "ok", mask=mask_name, **fields)

        def write_mask() -> str:
            if result.probabilities is not None:
                write_probabilities(result.probabilities, result.properties, staging, case.name)
            scan.write_mask(result.mask, staging / mask_name)
            return self._directory.compute_digest(mask_name, staging)

        with self._directory.create_staging() as staging, ThreadPoolExecutor(1) as executor:
            mask_digest = executor.submit(write_mask)
            if result.mask.size > LARGE_SCAN_VOXELS:  # Writing and measuring each need copies of the mask.
                mask_digest.result()
            record.note = " ".join(filter(None, [scan.note, self._write_seg(case, scan, result.mask, staging)]))
            record = self._write_report(scan, result.mask, record, staging)
            record.mask_digest = mask_digest.result()
            record.files = self._directory.compute_staged_digests(staging, {mask_name: [record.mask_digest]})
            self._manifest.commit_case(case, staging, record)
        logger.info("%s is done (%s).%s", case.name, progress, record.note and f" {record.note}")

    def _measure_case(self, case: Case) -> None:
        previous = self._manifest.read_record(case)
        assert previous.mask
        digest, is_predicted = (
            self._directory.compute_digest(previous.mask),
            self._manifest.is_current_prediction(previous),
        )
        scan = read_scan(case, self._models, check=False)
        mask = scan.read_mask(self._directory.path / previous.mask)
        record = replace(previous, mask_digest=digest, report_digest=None, volumes=[], lesions=[])
        with self._directory.create_staging() as staging:
            has_seg = (self._directory.path / "dicom_seg" / f"{case.name}.dcm").exists()
            if is_predicted:
                notes = [scan.note, None if has_seg else self._write_seg(case, scan, mask, staging)]
            else:
                notes = [_KEPT_NOTE, "The DICOM SEG shows the prediction." if has_seg else None, scan.note]
            record.status, record.note = "ok" if is_predicted else "kept", " ".join(filter(None, notes))
            has_overlay = (
                digest == previous.mask_digest and (self._directory.path / list_report_files(case.name)[0]).exists()
            )
            record = self._write_report(scan, mask, record, staging, has_overlay)
            record.files = self._directory.compute_staged_digests(staging)
            self._manifest.commit_case(case, staging, record)
        logger.info("%s keeps its mask.%s", case.name, record.note and f" {record.note}")

    def _write_report(
        self, scan: Scan, mask: np.ndarray, record: CaseRecord, staging: Path, has_overlay: bool = False
    ) -> CaseRecord:
        if not (reporter := self._manifest.reporter):
            return record
        return reporter.write_report(
            LabeledScan.from_image(scan.channels[0], mask, scan.has_scale), record, staging, has_overlay
        )

    def _write_seg(self, case: Case, scan: Scan, mask: np.ndarray, staging: Path) -> str | None:
        """Write the SEG of a DICOM series. Return the reason if its headers do not permit one."""
        if case.series:
            from nnunet_ext.imaging.dicom_seg import NoSegError, write_seg

            model, trainers = self._models[0], " + ".join(dict.fromkeys(model.trainer_name for model in self._models))
            path, algorithm = staging / "dicom_seg" / f"{case.name}.dcm", f"{model.plans.dataset_name} {trainers}"
            try:
                write_seg(scan.create_mask_image(mask), case.series, model.dataset.labels.structures, path, algorithm)
            except NoSegError as error:
                return str(error)
        return None
