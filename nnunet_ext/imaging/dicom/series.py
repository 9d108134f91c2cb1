"""The DICOM slices of one scan, and the validation that they form a volume."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.input_validation import check_size
from nnunet_ext.imaging.slice_stack import SliceStack
from nnunet_ext.utils.errors import UserError

MAX_INTERPOLATED_GAP_MM = 10
MAX_TILT_DEGREES = 60
POSITION_TOLERANCE_MM = 0.01


@dataclass(frozen=True, eq=False)
class Slice:
    entry: FileEntry
    frame: int
    uid: str = field(repr=False)
    sop_class: str
    is_secondary: bool  # created after the examination, according to its ImageType
    size: tuple[int, int]  # columns, rows
    plane: np.ndarray | None  # see ``get_frame_plane``
    thickness: float


@dataclass(frozen=True, eq=False)
class Series:
    """One scan. Its ``str`` and ``key`` are safe to print. Fields omitted from its ``repr`` may identify a patient."""

    slices: tuple[Slice, ...] = field(repr=False)  # in the order of the image's third axis
    modality: str
    number: int | None
    uid: str = field(repr=False)
    description: str = field(repr=False)
    patient: str = field(repr=False)  # equal for the scans of one patient; empty if the header has no ID or name
    study: str = field(repr=False)
    frame_of_reference: str = field(repr=False)
    read_errors: dict[FileEntry, str] = field(default_factory=dict)  # of unreadable files that may belong to it
    part: int | None = None  # counted from 1 if a DICOM series contains several scans, such as phases or echoes
    duplicate_count: int = 0  # slices that were omitted because another has the same position

    @cached_property
    def source(self) -> Path:
        """The only file, or the directory that contains all files."""
        return Path(os.path.commonpath([entry.path for entry in self.entries or self.read_errors]))

    @cached_property
    def entries(self) -> list[FileEntry]:
        return list(dict.fromkeys(dicom_slice.entry for dicom_slice in self.slices))

    @cached_property
    def key(self) -> str:
        """Twelve hexadecimal digits that distinguish this scan from others, and are the same in every run."""
        first = self.slices[0].uid if self.slices else min(self.read_errors).path.as_posix()
        identity = f"{self.study} {self.uid} {first}"
        if self.part and len({dicom_slice.uid for dicom_slice in self.slices}) < len(self.slices):
            identity += f" {self.part}"
        if not (self.uid or first):  # An anonymizer has removed the UIDs, which leaves the path and the content.
            identity += f" {self.source.resolve()} {self.compute_sample_digest()}"
        return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:12]

    def compute_sample_digest(self) -> str:
        """Hash the first 4 MiB of the middle file, which is enough to distinguish two scans."""
        with (self.entries or list(self.read_errors))[len(self.entries) // 2].open() as stream:
            return hashlib.sha256(stream.read(2**22)).hexdigest()[:16]

    @property
    def full_number(self) -> str:
        """The series number, such as ``5``, or ``5.2`` for the second scan in series 5."""
        return ".".join(str(number) for number in (self.number, self.part) if number is not None)

    def matches_filter(self, text: str) -> bool:
        """Return whether ``text`` is the series' number or modality, or a substring of its description."""
        if text.isdecimal():
            return self.number == int(text)
        if re.fullmatch(r"\d+\.\d+", text) and self.part:
            return text == self.full_number
        return text.casefold() == self.modality.casefold() or text.casefold() in self.description.casefold()

    @property
    def problem(self) -> str | None:
        """The error message of ``read_series``, if the headers already show that it will fail."""
        try:
            self.create_stack()
        except UserError as error:
            return str(error)
        return None

    @property
    def note(self) -> str | None:
        """A description of the resampling to a regular grid, if any is needed."""
        stack, notes = self.create_stack(), []
        if stack.in_plane_shift:
            notes.append(f"A gantry tilt of {stack.tilt_degrees:.1f} degrees was corrected.")
        if stack.missing_count:
            notes.append(f"{stack.missing_count} missing slice(s) were interpolated.")
        elif not stack.is_evenly_spaced:
            gaps, spacing = np.diff(stack.depths), stack.slice_spacing
            notes.append(f"Slices {gaps.min():.3g} to {gaps.max():.3g} mm apart were resampled to {spacing:.3g} mm.")
        if self.duplicate_count:
            notes.append(f"{self.duplicate_count} duplicate slice(s) were omitted.")
        return " ".join(notes) or None

    def __str__(self) -> str:
        return f"{self.source} ({self.modality} series {self.full_number}".rstrip() + f", {len(self.slices)} slices)"

    def create_stack(self) -> SliceStack:
        """Return the geometry of the slices. Raise a UserError unless they form one volume."""
        if self.read_errors:
            raise UserError(self.read_errors[min(self.read_errors)])
        if any(dicom_slice.plane is None for dicom_slice in self.slices):
            raise UserError(f"{self} lacks a valid position, orientation or pixel spacing. Export it with all three.")
        if (stack := stack_slices(self.slices)) is None:
            raise UserError(f"The slices of {self} differ in size, spacing or angle. Export one reconstruction.")
        if not stack.is_evenly_spaced:
            self._check_gaps(np.diff(stack.depths))
        if stack.tilt_degrees > MAX_TILT_DEGREES:
            raise UserError(
                f"The slices of {self} are not in a stack: their tilt is {stack.tilt_degrees:.0f} degrees, expected at "
                f"most {MAX_TILT_DEGREES}. Export one reconstruction."
            )
        check_size(stack.grid.size, self)
        return stack

    def _check_gaps(self, gaps: np.ndarray) -> None:
        if gaps.min() < POSITION_TOLERANCE_MM:
            raise UserError(
                f"{self} has duplicate slices, and no header attribute separates them into scans. If it contains "
                "several phases, echoes or time points, export one of them."
            )
        median_gap = np.quantile(gaps, 0.5, method="lower")
        thicknesses = np.array([dicom_slice.thickness for dicom_slice in self.slices])
        expected_gaps = np.maximum(median_gap, np.maximum(thicknesses[:-1], thicknesses[1:]))
        for index in np.flatnonzero((gaps > MAX_INTERPOLATED_GAP_MM + 0.2) & (gaps > 1.5 * expected_gaps)):
            raise UserError(
                f"{self} has missing slices: after slice {index + 1} comes a gap of {gaps[index]:.4g} mm, expected "
                f"{median_gap:.4g} mm. Up to {MAX_INTERPOLATED_GAP_MM} mm is interpolated. Export the complete series."
            )


def stack_slices(slices: Sequence[Slice]) -> SliceStack | None:
    """Return the stack of ``slices``, or None unless all have a position and one size, pixel spacing and direction."""
    planes = np.array([dicom_slice.plane for dicom_slice in slices if dicom_slice.plane is not None])
    first = slices[0]
    if len(planes) < len(slices) or any(dicom_slice.size != first.size for dicom_slice in slices):
        return None
    max_offset = np.abs(planes[:, :2] - planes[0, :2]).max() * max(first.size)
    if max_offset > np.linalg.norm(planes[0, :2], axis=1).min() / 2:
        return None
    return SliceStack(first.size, planes[0, :2], planes[:, 2], first.thickness)


def compute_normal(plane: np.ndarray) -> np.ndarray:
    normal = np.cross(plane[0], plane[1])
    return normal / np.linalg.norm(normal)
