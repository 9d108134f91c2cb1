"""``predict``: from a directory of scans to a directory of masks, pages and tables.

Importing this module does not import torch, so that the first scan can be read meanwhile.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_ext.inference.jobs.case_planner import CaseAction, CasePlanner
from nnunet_ext.inference.jobs.cases import Case, CaseSource, find_cases
from nnunet_ext.inference.jobs.input_digests import read_case
from nnunet_ext.inference.jobs.manifest import OutputManifest
from nnunet_ext.inference.jobs.model_reporter import create_reporter
from nnunet_ext.inference.jobs.output_directory import OutputDirectory
from nnunet_ext.inference.jobs.pipeline import Pipeline, PrefetchedCases
from nnunet_ext.inference.settings import Settings
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_path
from nnunet_ext.utils.global_state import suppress_dicom_warnings

if TYPE_CHECKING:
    from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor
    from nnunet_ext.inference.model import Models

logger = logging.getLogger(__name__)


@dataclass
class PredictionOutcome:
    """The result of ``predict``.

    Attributes:
        masks: The path of each case's mask, including those that a previous call completed.
        failures: The error message of each case that failed.
        doubts: The reason for each case that has the status ``doubtful``.
        kept: The cases whose masks have been edited, or were written by another program.
    """

    masks: dict[str, Path] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)


def predict(
    source: CaseSource,
    output: StrPath,
    model: "Models | Callable[[], Models]",
    settings: Settings | None = None,
    *,
    series: Sequence[str] = (),
    previous_stage: StrPath | None = None,
    keep_existing: bool = False,
    part: tuple[int, int] = (0, 1),
    organs: Sequence[str] | None = None,
    report: bool = True,
) -> PredictionOutcome:
    """Segment scans, and write their masks, measurements and pages to a directory.

    A case that a previous call completed with the same scan, model and settings is skipped. A case that fails does not
    stop the others, and keeps any previous mask. If a case's scan has changed, its results move to ``previous/``.

    Args:
        source: A scan, a directory of scans, a tree of DICOM series, or the file of each channel by case name.
        output: The output directory.
        model: A results directory, a zip or the result of ``load_model``. A list of them is an ensemble. A function
            that returns any of these is called while the first scan is read.
        settings: The prediction settings. The defaults are nnU-Net's.
        series: Select the DICOM series that match one of these numbers, modalities, case names or descriptions.
        previous_stage: The directory with the masks of a cascade's first stage. By default that stage is run.
        keep_existing: Skip every case that has a valid mask, whichever model or program wrote it.
        part: ``(index, count)``, to take every ``count``-th case from ``index`` on.
        organs: The labels that are organs, each as ``"ORGAN"`` or ``"ORGAN:LESION,..."``. By default they are inferred.
        report: Measure each mask, check its plausibility, and write its overlay and page.

    Returns:
        The masks, failures and doubts by case name.

    Raises:
        UserError: An argument is invalid, or the call would replace a file that was edited or that it did not write.
    """
    output, settings = expand_path(output), settings or Settings()
    previous_stage = expand_path(previous_stage) if previous_stage else None
    if not 0 <= part[0] < part[1]:
        raise UserError(f"part={part} is invalid. Expected 0 <= index (-part_id) < count (-num_parts).")
    # The warning filters are shared by all threads, so they must not change while one converts a network.
    with suppress_dicom_warnings(), ThreadPoolExecutor(1) as executor:
        all_cases, prefetched = _prefetch_first_case(source, output, series, part, executor)
        ensemble = _load_ensemble(model() if callable(model) else model, settings, previous_stage)
        if (raster_suffix := ensemble.models[0].raster_suffix) or not all_cases:
            all_cases = find_cases(source, series, raster_suffix)
        source_path = None if isinstance(source, Mapping) else expand_path(source).absolute()
        for directory in {source_path, previous_stage, *(file.parent for case in all_cases for file in case.files)}:
            if directory and output.exists() and directory.exists() and output.samefile(directory):
                raise UserError(f"output={output} contains the input. Choose another output directory (-o).")

        cases, reporter = all_cases[part[0] :: part[1]], create_reporter(ensemble.models, organs) if report else None
        manifest = OutputManifest(output, ensemble, reporter, previous_stage, keep_existing)
        planner = CasePlanner(manifest)
        pending = planner.plan_actions(cases)
        if done_count := len(cases) - len(pending[CaseAction.PREDICT]):
            logger.info("%d of %d cases are done already.", done_count, len(cases))
        pipeline = Pipeline(ensemble, manifest, prefetched)
        with manifest.directory.register_call(manifest.config_digest):
            manifest.update_records(planner.updates, source_path, all_cases)
            try:
                pipeline.predict_cases(pending[CaseAction.PREDICT])
                pipeline.measure_cases(pending[CaseAction.MEASURE])
            finally:
                records = {record.case: record for record in manifest.write_summaries()}
    done = [records[case.name] for case in cases if case.name in records and case.name not in pipeline.failures]
    return PredictionOutcome(
        {record.case: output / str(record.mask) for record in done},
        pipeline.failures,
        {record.case: record.note for record in done if record.status == "doubtful"},
        [record.case for record in done if record.status == "kept"],
    )


def find_current_masks(
    source: CaseSource, output: StrPath, model: "Models", settings: Settings | None = None
) -> dict[str, Path]:
    """Return the unmodified masks in ``output`` that ``predict`` wrote from the same scans, model and settings."""
    ensemble = _load_ensemble(model, settings or Settings(), None)
    planner = CasePlanner(OutputManifest(expand_path(output), ensemble))
    cases = find_cases(source, raster_suffix=ensemble.models[0].raster_suffix)
    return {case.name: mask for case in cases if (mask := planner.find_current_mask(case))}


def _prefetch_first_case(
    source: CaseSource, output: Path, series: Sequence[str], part: tuple[int, int], executor: Executor
) -> tuple[list[Case], PrefetchedCases]:
    """Find the cases as for a model that reads no raster files, and start to read the first that has no record."""
    with suppress(UserError):  # The search is repeated once the model is known.
        cases, directory = find_cases(source, series), OutputDirectory(output)
        for case in cases[part[0] :: part[1]]:
            if not case.problem and not directory.get_record_path(case.name).exists():
                return cases, {case.name: executor.submit(read_case, case)}
        return cases, {}
    return [], {}


def _load_ensemble(model: "Models", settings: Settings, previous_stage: Path | None) -> "EnsemblePredictor":
    from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor
    from nnunet_ext.inference.model import resolve_models

    models = resolve_models(model)
    if previous_stage and not any(model.configuration.previous_stage_name for model in models):
        raise UserError(f"previous_stage={previous_stage} is given, but the model is no cascade's second stage.")
    if len(models) == 1 and models[0].largest_only and settings.model_postprocessing:
        logger.info("Applying the post-processing that nnU-Net determined for this model.")
    return EnsemblePredictor(models, settings, first_stage_is_given=bool(previous_stage))
