"""Lung masks for a directory of scans."""

import logging
from pathlib import Path

from nnunet_ext.imaging.dicom import read_series
from nnunet_ext.imaging.lungs import lung_mask
from nnunet_ext.imaging.reading import read_image, write_image
from nnunet_ext.inference.jobs.cases import Case, find_cases, format_error
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_path
from nnunet_ext.utils.progress import track_progress

logger = logging.getLogger(__name__)


def write_lung_masks(
    source: StrPath, output: StrPath, channels: bool = False, overwrite: bool = False
) -> dict[str, str]:
    """Write a lung mask for each chest CT. A case that fails does not stop the others.

    Args:
        source: A scan, a directory of scans, or a tree of DICOM series.
        output: The directory for the masks, which are named ``CASE.nii.gz``.
        channels: Write the scan as ``CASE_0000.nii.gz`` and the mask as ``CASE_0001.nii.gz`` instead.
        overwrite: Replace existing files of those names.

    Returns:
        The error message of each case that failed, by case name.

    Raises:
        UserError: ``source`` contains no scan, ``output`` contains the input, or a file exists without ``overwrite``.
    """
    source, output = expand_path(source), expand_path(output)
    cases = find_cases(source)
    if output.resolve() in {source.resolve(), *(file.parent.resolve() for case in cases for file in case.files)}:
        raise UserError(f"output={output} contains the input. Choose another output directory (-o).")
    suffixes = ["_0000.nii.gz", "_0001.nii.gz"] if channels else [".nii.gz"]
    targets = [[output / f"{case.name}{suffix}" for suffix in suffixes] for case in cases]
    if not overwrite and (existing := [path for paths in targets for path in paths if path.exists()]):
        raise UserError(f"{existing[0]} already exists. Choose another directory (-o), or allow that (--overwrite).")
    output.mkdir(parents=True, exist_ok=True)

    failures = {}
    for case, paths in track_progress(zip(cases, targets, strict=True), "Finding lungs", len(cases)):
        try:
            _write_case(case, paths)
        except (UserError, OSError) as error:
            failures[case.name] = case.redact_paths(format_error(error))
            logger.error("%s failed: %s", case.name, failures[case.name])
    return failures


def _write_case(case: Case, paths: list[Path]) -> None:
    if case.problem:
        raise UserError(case.problem)
    scan = read_series(case.series) if case.series else read_image(case.source)
    images = [scan, lung_mask(scan, case.source)]
    for image, path in zip(images[-len(paths) :], paths, strict=True):
        write_image(image, path)
