"""``measure``: the measurements, tables and pages of ``predict``, for masks from any program. No torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_ext.evaluation.prediction_sources import PredictionSource
from nnunet_ext.formats.case_files import list_masks
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.lesions import LabelProfiles, compute_mask_statistics, pool_mask_statistics
from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.imaging.reading.raster import get_raster_stem
from nnunet_ext.inference.jobs.case_report import CaseReporter, list_report_files
from nnunet_ext.inference.jobs.cases import Case, find_cases, format_error
from nnunet_ext.inference.jobs.output_directory import OutputDirectory
from nnunet_ext.inference.jobs.records import CaseRecord, create_record
from nnunet_ext.inference.jobs.summary_report import SUMMARY_FILES, write_summaries
from nnunet_ext.inference.measurement.label_context import LabelContext
from nnunet_ext.inference.measurement.mask_loader import ImageSource, LabelEntries, load_labeled_scan
from nnunet_ext.inference.measurement.volumetry import Measurements, measure_mask
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path, is_hidden_or_system_file
from nnunet_ext.utils.global_state import suppress_dicom_warnings
from nnunet_ext.utils.parallel import map_cases, resolve_thread_count
from nnunet_ext.utils.progress import track_progress

logger = logging.getLogger(__name__)

LabelSource = Mapping[str, int | Sequence[int]] | StrPath


def measure(
    scan: ImageSource, mask: ImageSource, labels: LabelSource | None = None, *, organs: Sequence[str] | None = None
) -> Measurements:
    """Measure the labels and the lesions of one mask, without writing a file.

    Args:
        scan: A SimpleITK image, a nibabel image, or the path of a file or of one DICOM series. Intensities are taken
            from its first channel.
        mask: A SimpleITK image, a nibabel image, or the path of a label map, a Slicer segmentation, a DICOM SEG or an
            RTSTRUCT. It may be cropped, or have another axis order than ``scan``.
        labels: The value or values of each label by its name, or the path of a ``dataset.json``. By default the
            ``dataset.json`` in the directory of ``mask``, or else the mask's own segment names or values.
        organs: The labels that are organs, each as ``"ORGAN"`` or ``"ORGAN:LESION,..."``. By default they are inferred.

    Returns:
        The rows of ``volumes.csv`` and of ``lesions.csv``.

    Raises:
        UserError: An image cannot be read, ``mask`` is not aligned with ``scan``, or a label is not in ``labels``.
    """
    given, profiles = _load_labels(labels, expand_path(mask).parent if isinstance(mask, str | os.PathLike) else None)
    inferred: LabelEntries = {}
    with suppress_dicom_warnings():
        loaded = load_labeled_scan(scan, mask, given, inferred)
    if not given and not inferred:
        return Measurements([], [])
    context = LabelContext(given or Labels("mask", dict(inferred)), organs, profiles)
    return measure_mask(loaded, context.labels.structures, context.find_organs(loaded))[0]


def write_measurements(
    scans: StrPath,
    masks: StrPath,
    output: StrPath,
    labels: LabelSource | None = None,
    *,
    organs: Sequence[str] | None = None,
    series: Sequence[str] = (),
) -> dict[str, str]:
    """Write the tables and pages of ``predict`` for existing masks. A case that fails does not stop the others.

    Args:
        scans: A scan, a directory of scans, or a tree of DICOM series. A scan without a mask is skipped.
        masks: A directory of masks that are named after their cases, or one mask. See ``measure`` for the formats.
        output: The output directory. The results of a previous call are replaced.
        labels: The value or values of each label by its name, or the path of a ``dataset.json``. By default the
            ``dataset.json`` in the directory of the masks, or else their own segment names or values.
        organs: The labels that are organs, each as ``"ORGAN"`` or ``"ORGAN:LESION,..."``. By default they are inferred.
        series: Select the DICOM series that match one of these numbers, modalities, case names or descriptions.

    Returns:
        The error message of each case that failed, by case name.

    Raises:
        UserError: A mask has no scan, or the call would replace a file that was edited or that it did not write.
    """
    masks, directory = expand_path(masks), OutputDirectory(expand_path(output))
    with suppress_dicom_warnings():
        pairs = _match_masks(expand_path(scans), masks, series)
        if directory.list_record_paths():
            raise UserError(
                f"output={directory.path} is an output directory of predict. Choose another (-o), or run predict "
                "again, which measures the masks that have been edited."
            )
        recorded = directory.read_shared_digests()
        names = [*SUMMARY_FILES, *(name for case, _ in pairs for name in list_report_files(case.name))]
        directory.validate_replaceable(names, recorded)
        given, profiles = _load_labels(labels, masks if masks.is_dir() else masks.parent)
        inferred: LabelEntries = {}
        context = _create_context(pairs, given, inferred, profiles, organs)

        def measure_case(pair: tuple[Case, Path]) -> CaseRecord:
            case, mask = pair
            try:
                scan = load_labeled_scan(case, mask, given, inferred)
                return CaseReporter(context).write_report(scan, create_record(case, "measured"), staging)
            except (UserError, OSError) as error:
                message = case.redact_paths(detail := format_error(error), mask.parent)
                logger.error("%s failed: %s", case.name, message)
                return create_record(case, "failed", error=message, detail=detail)

        with directory.register_call("measure"), directory.create_staging() as staging:
            records = map_cases(measure_case, pairs, "Measuring", resolve_thread_count())
            write_summaries(staging, records, context.labels.structures)
            with directory.acquire_lock():
                directory.replace_shared_files(staging, obsolete=recorded)
    return {record.case: record.error for record in records if record.error}


def _match_masks(scans: Path, masks: Path, series: Sequence[str]) -> list[tuple[Case, Path]]:
    if not masks.exists():
        raise UserError(f"masks={masks} does not exist. Check the path.")
    files = _list_mask_files(masks) if masks.is_dir() else {normalize_case_name(_get_mask_stem(masks)): masks}
    if not files:
        raise UserError(f"There is no mask in {masks}. Expected NIfTI, NRRD, MHA, PNG, TIFF or .dcm files.")
    raster_suffixes = [file.suffix.lower() for file in files.values() if get_raster_stem(file.name)]
    cases = {
        normalize_case_name(case.name): case for case in find_cases(scans, series, next(iter(raster_suffixes), None))
    }
    if len(cases) == 1 and masks.is_file():
        return [(case, masks) for case in cases.values()]
    # A single scan selects its own mask from a directory of many.
    if (missing := sorted(files.keys() - cases.keys())) and (len(cases) > 1 or not files.keys() & cases.keys()):
        raise UserError(
            f"{scans} has no scan for the masks {format_truncated_list(missing)}. Expected each mask to be named after "
            f"its case: {format_truncated_list(cases)}."
        )
    if skipped := cases.keys() - files.keys():
        logger.warning("Skipping %d scans without a mask: %s.", len(skipped), format_truncated_list(sorted(skipped)))
    return [(case, files[name]) for name, case in cases.items() if name in files]


def _list_mask_files(directory: Path) -> dict[str, Path]:
    """A Slicer segmentation takes precedence over the label map of the same case, from which it was made."""
    dicom = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() == ".dcm" and not is_hidden_or_system_file(path.name)
    ]
    files = sorted([*list_masks(directory).values()] or dicom, key=lambda path: path.name.lower().endswith(".seg.nrrd"))
    return {normalize_case_name(_get_mask_stem(path)): path for path in files}


def _get_mask_stem(path: Path) -> str:
    """Slicer saves the segmentation of ``a.nii.gz`` as ``a.seg.nrrd`` or ``a.nii.gz.seg.nrrd``."""
    if not path.name.lower().endswith(".seg.nrrd"):
        return get_image_stem(path.name) or path.stem
    return get_image_stem(stem := path.name[: -len(".seg.nrrd")]) or stem


def _load_labels(labels: LabelSource | None, mask_directory: Path | None) -> tuple[Labels | None, LabelProfiles]:
    """Also return the profiles of the training masks, if ``dataset.json`` is that of a model or of its predictions."""
    if isinstance(labels, Mapping):
        entries = {name: list(value) if isinstance(value, tuple) else value for name, value in labels.items()}
        return Labels.parse(dict(entries), "labels"), {}
    if labels is None and not (mask_directory and (mask_directory / "dataset.json").exists()):
        return None, {}
    file = expand_path(labels or Path(str(mask_directory), "dataset.json"))
    if not file.is_file():
        raise UserError(f"labels={file} is not a file. Expected a dataset.json (-djfile).")
    dataset = DatasetJson.read(file)
    source = PredictionSource(file.parent, {}, sorted(file.parent.glob("fold_*")), dataset)
    return dataset.labels, source.read_label_profiles() or {}


def _create_context(
    pairs: Sequence[tuple[Case, Path]],
    labels: Labels | None,
    inferred: LabelEntries,
    profiles: LabelProfiles,
    organs: Sequence[str] | None,
) -> LabelContext:
    """Without labels or training statistics, take them from all masks, so that every case has the same organs."""
    if labels and (profiles or len(pairs) == 1):
        return LabelContext(labels, organs, profiles)
    context = labels and LabelContext(labels, organs)
    statistics, errors = [], []
    for case, mask in track_progress(pairs, "Reading masks", len(pairs)):
        try:
            scan = load_labeled_scan(case, mask, labels, inferred)
        except (UserError, OSError) as error:  # The second pass records it.
            errors.append(case.redact_paths(format_error(error), mask.parent))
            continue
        current = labels or Labels("masks", dict(inferred))
        statistics.append(
            compute_mask_statistics(scan.mask, current.structures, scan.grid.voxel_volume, current.ignore)
        )
    if not context and not inferred:
        raise UserError(errors[0] if errors else "All masks are empty. Give their labels (-djfile).")
    context = context or LabelContext(Labels("the masks", dict(inferred)), organs)
    return replace(context, profiles=pool_mask_statistics(statistics))
