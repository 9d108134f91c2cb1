"""Atomic writing of a dataset in nnU-Net's raw format."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np
import SimpleITK as sitk

from nnunet_ext.formats.case_list import PLUGIN_KEY, SPLITS_FILE, write_case_list
from nnunet_ext.formats.case_names import format_channel_stem
from nnunet_ext.formats.dataset_json import PLUGIN_FORMAT
from nnunet_ext.formats.splits import assign_folds, build_splits
from nnunet_ext.imaging.reading import write_image
from nnunet_ext.imaging.reading.raster import write_tiff
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write, write_json
from nnunet_ext.utils.locks import try_lock
from nnunet_ext.utils.parallel import map_cases, resolve_thread_count
from nnunet_ext.utils.paths import RootVariable, get_root_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseData:
    """A case in memory. The mask is on the grid of the channels, index for index.

    Only a test case may have no mask. A channel that is a path is a validated ``.nii.gz`` file, and is copied.
    """

    channels: Sequence[sitk.Image | Path]
    mask: sitk.Image | None = None
    patient: str = ""  # Cases with one key share a fold. It is stored, so must identify nobody. Default: the case name.
    stratum: float | None = None  # the value that folds are balanced by. Default: the foreground fraction
    has_spacing: bool = True  # False for a TIFF volume without a spacing file


@dataclass(frozen=True)
class SourceCase:
    name: str
    load: Callable[[], CaseData]  # called once, in a worker thread; raises UserError for an invalid file
    fold: int | None = None  # a published fold; these are used if every case has one and they are not all equal
    same_as: str | None = None  # the scan's identity across datasets
    is_test: bool = False  # written to imagesTs and labelsTs, and assigned to no fold


@dataclass(frozen=True)
class DatasetMetadata:
    dataset_id: int
    name: str  # The directory is Dataset<dataset_id>_<name>.
    source: str  # the name of the converter
    channels: Sequence[str]
    labels: Mapping[str, int | Sequence[int]]  # without the background; a sequence is a region
    dimension: int = 3
    is_tiff: bool = False  # TIFF volumes are written as TIFF, so that the model predicts files of the same format.
    extra_fields: Mapping[str, Any] = field(default_factory=dict)  # additional entries of dataset.json
    plugin_fields: Mapping[str, Any] = field(default_factory=dict)  # additional entries under its key "nnunet_ext"


def write_dataset(
    metadata: DatasetMetadata,
    cases: Sequence[SourceCase],
    sources: Sequence[Path],
    thread_count: int | None = None,
    finalize: Callable[[Path], None] | None = None,
) -> Path:
    """Write ``cases``, ``dataset.json`` and the folds to a new directory in ``nnUNet_raw``, and return its path.

    ``thread_count`` cases are in memory at a time. ``finalize`` may add files to the directory before it is renamed.
    Every case is read even after one has failed, so that one error lists all invalid files.
    """
    thread_count = resolve_thread_count(thread_count)
    output_directory = resolve_output_directory(metadata.dataset_id, metadata.name, sources)
    training = [case for case in cases if not case.is_test]
    if not training:
        raise UserError("None of the scans has a mask, so there is nothing to train on. Add the masks.")
    with _lock_dataset_id(metadata.dataset_id), atomic_write(output_directory) as directory:
        patients, strata = _write_cases(directory, metadata, cases, thread_count)
        folds = {case.name: case.fold for case in training if case.fold is not None}
        is_published = len(folds) == len(training) and len(set(folds.values())) > 1
        if not is_published:
            folds = assign_folds({case.name: patients[case.name] for case in training}, strata)
        write_json(directory / SPLITS_FILE, splits := build_splits(folds))
        write_json(directory / "dataset.json", _build_dataset_json(metadata, len(training)))
        same_as = {case.name: case.same_as for case in cases if case.same_as}
        write_case_list(directory, patients, same_as, splits if is_published else None)
        if finalize:
            finalize(directory)
        resolve_output_directory(metadata.dataset_id, metadata.name, ())  # Other programs ignore the lock.
    test_summary = f" and {len(cases) - len(training)} test cases" if len(cases) > len(training) else ""
    logger.info("Wrote %d training cases%s to %s", len(training), test_summary, output_directory)
    return output_directory


def resolve_output_directory(dataset_id: int, name: str, sources: Sequence[Path]) -> Path:
    """Return the directory of a new dataset. Raise a UserError if its ID is in use or it would be inside a source."""
    if not 0 < dataset_id < 1000:
        raise UserError(f"The dataset ID (-d) is {dataset_id}, expected 1 to 999.")
    directory = get_root_directory("nnUNet_raw") / f"Dataset{dataset_id:03d}_{name}"
    for root in get_args(RootVariable):
        for existing in Path(os.environ[root]).glob(f"Dataset{dataset_id:03d}*") if os.environ.get(root) else ():
            # A model of the same name may have been downloaded. Preprocessed data would be used instead of this data.
            if existing.is_dir() and (root != "nnUNet_results" or existing.name != directory.name):
                raise UserError(f"{existing} already exists. Choose another dataset ID (-d), or move that directory.")
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist. Check the path.")
        if directory.resolve().is_relative_to(source.resolve()):
            raise UserError(
                f"{directory} would be inside the source {source}. Pass a subdirectory, or move the source."
            )
    return directory


@contextmanager
def _lock_dataset_id(dataset_id: int) -> Iterator[None]:
    """Reserve an ID during a conversion, since no directory shows that it is in use until the dataset is complete."""
    lock_file = get_root_directory("nnUNet_raw") / f".converting-{dataset_id:03d}"
    with ExitStack() as exit_stack:
        if not try_lock(lock_file, exit_stack):
            raise UserError(f"Another conversion is writing dataset {dataset_id}. Choose another dataset ID (-d).")
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file. There, filelock deletes it on release.
                lock_file.unlink()


def _write_cases(
    directory: Path, metadata: DatasetMetadata, cases: Sequence[SourceCase], thread_count: int
) -> tuple[dict[str, str], dict[str, float]]:
    """Write the images and masks, and return the patient and the stratum of each case."""
    failure = threading.Event()

    def convert_case(case: SourceCase) -> tuple[str, float]:
        try:
            data = case.load()
            return data.patient or case.name, 0.0 if failure.is_set() else _write_case(directory, metadata, case, data)
        except UserError:
            failure.set()
            raise

    results = map_cases(convert_case, cases, "Converting", thread_count, error_footer="Nothing was written.")
    names, (patients, strata) = [case.name for case in cases], zip(*results, strict=True)
    return dict(zip(names, patients, strict=True)), dict(zip(names, strata, strict=True))


def _write_case(directory: Path, metadata: DatasetMetadata, case: SourceCase, data: CaseData) -> float:
    """Write one case, and return its stratum."""

    def write_file(image: sitk.Image | Path, role: str, stem: str) -> None:
        subdirectory = directory / f"{role}{'Ts' if case.is_test else 'Tr'}"
        subdirectory.mkdir(parents=True, exist_ok=True)
        if isinstance(image, Path):
            shutil.copyfile(image, subdirectory / f"{stem}.nii.gz")
        elif metadata.is_tiff:
            spacing_path = subdirectory / f"{case.name}.json" if data.has_spacing else None
            write_tiff(image, subdirectory / f"{stem}.tif", spacing_path)
        else:
            write_image(image, subdirectory / f"{stem}.nii.gz")

    for index, channel in enumerate(data.channels):
        write_file(channel, "images", format_channel_stem(case.name, index))
    if data.mask is None:
        return 0.0
    values = sitk.GetArrayViewFromImage(data.mask)
    max_label = max(int(np.max(label)) for label in metadata.labels.values())
    if values.max() > max_label:
        raise UserError(f"The mask of {case.name} contains the value {values.max()}, expected at most {max_label}.")
    write_file(data.mask, "labels", case.name)
    if data.stratum is not None:
        return float(data.stratum)
    ignored_count = np.count_nonzero(values == max_label) if "ignore" in metadata.labels else 0
    return float((np.count_nonzero(values) - ignored_count) / values.size)


def _build_dataset_json(metadata: DatasetMetadata, training_count: int) -> dict[str, Any]:
    # The reorienting reader makes training and prediction independent of the axis order on disk. It requires 3D.
    nifti_reader = "SimpleITKIOWithReorient" if metadata.dimension == 3 else "SimpleITKIO"
    return {
        "name": metadata.name,
        "channel_names": {str(index): name for index, name in enumerate(metadata.channels)},
        "labels": {"background": 0, **metadata.labels},
        "numTraining": training_count,
        "file_ending": ".tif" if metadata.is_tiff else ".nii.gz",
        "overwrite_image_reader_writer": "Tiff3DIO" if metadata.is_tiff else nifti_reader,
        **metadata.extra_fields,
        PLUGIN_KEY: {"format": PLUGIN_FORMAT, "source": metadata.source, **metadata.plugin_fields},
    }
