"""A user's cohort as its headers and paths describe it, before any voxel is read."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from nnunet_ext.dataset_conversion.directory.file_discovery import SourceFile
from nnunet_ext.dataset_conversion.directory.labels import LabelMap
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.slicer_segmentation import SlicerSegment
from nnunet_ext.utils.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskFile:
    source: SourceFile | FileEntry  # an image, or a DICOM SEG or RTSTRUCT file
    structures: tuple[str, ...] = ()
    segments: tuple[SlicerSegment, ...] = ()  # from the header, if 3D Slicer wrote the file

    @property
    def is_label_map(self) -> bool:
        """Whether its labels are selected by value, as opposed to by structure name."""
        return isinstance(self.source, SourceFile) and not self.structures


@dataclass(eq=False)
class CohortCase:
    scans: list[SourceFile]  # one per channel, or one with all channels
    masks: list[MaskFile] = field(default_factory=list)  # empty only in a test set without masks
    patient: str = ""  # a sequential number, which identifies nobody; empty while it is unknown
    is_test: bool = False
    name: str = field(init=False)

    def __post_init__(self) -> None:
        # DICOM directories are often named after patients, so their names are not used.
        series, tokens = self.scans[0].series, self.scans[0].parsed_path.tokens
        self.name = f"scan_{series.key}" if series else "_".join(tokens) or "case"

    @property
    def structures(self) -> list[str]:
        return [name for mask in self.masks for name in mask.structures]

    @property
    def images(self) -> list[SourceFile]:
        """The scans, and the masks that are not DICOM SEG or RTSTRUCT files."""
        return [*self.scans, *(mask.source for mask in self.masks if isinstance(mask.source, SourceFile))]


@dataclass
class Cohort:
    cases: list[CohortCase] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)  # messages about files that can be skipped
    problems: list[str] = field(default_factory=list)  # messages about errors that must be fixed
    unselected: list[SourceFile] = field(default_factory=list)  # DICOM series with masks that --series excludes

    def describe(self, labels: LabelMap) -> Iterator[str]:
        for case in self.cases:
            yield f"{case.name} ({case.patient or 'patient unknown'}{', test set' * case.is_test})"
            yield from (f"  scan  {scan}" for scan in case.scans)
            for mask in case.masks:
                yield f"  mask  {mask.source}"
                yield from (f"          {name!r} -> {labels.find_label(name) or 'unused'}" for name in mask.structures)
        yield self.summary

    @property
    def summary(self) -> str:
        def format_counts(cases: list[CohortCase]) -> str:
            patients = {case.patient for case in cases} - {""}
            return f"{len(cases)} cases" + (f" of {len(patients)} patients" if patients else "")

        tests = [case for case in self.cases if case.is_test]
        return format_counts(self.cases) + (f", with {format_counts(tests)} held out for testing" if tests else "")

    def validate(self, skip_unpaired: bool) -> None:
        """Raise one UserError that lists everything that prevents the conversion."""
        problems = self.problems
        if self.unpaired and not (skip_unpaired and self.cases):
            hint = (
                "Name each mask like its scan, pass the paths of the masks (--masks), select among DICOM series "
                "(--series), or skip these files (--skip-unpaired)."
            )
            problems = [*self.unpaired, hint, *problems]
        if problems:
            raise UserError("\n".join(problems))
        for message in self.unpaired:
            logger.warning("Skipped: %s", message)
        if self.unselected:
            listing = format_truncated_list(self.unselected)
            logger.warning("Skipped with their masks, since they are not selected (--series): %s", listing)
