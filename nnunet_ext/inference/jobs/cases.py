"""Discovery of the cases in a file, a directory of files or a tree of DICOM series. This module imports no torch."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_ext.formats.case_names import split_channel
from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path, expand_paths, is_hidden_or_system_file

if TYPE_CHECKING:
    from nnunet_ext.imaging.dicom.series import Series

CaseSource = StrPath | Mapping[str, StrPath | Sequence[StrPath]]
"""A file or a directory to search, or the file of each channel by case name."""


@dataclass(frozen=True)
class Case:
    """Files by channel index, or a DICOM series, or the ``problem`` that prevents searching ``source``."""

    name: str
    source: Path
    channels: dict[int, Path] = field(default_factory=dict)
    series: "Series | None" = None
    problem: str | None = None

    @property
    def files(self) -> list[Path]:
        return sorted({entry.file for entry in self._entries}) if self.series else list(self.channels.values())

    @property
    def _entries(self) -> list[FileEntry]:
        return [*self.series.entries, *self.series.read_errors] if self.series else []

    def redact_paths(self, message: str, *directories: Path) -> str:
        """Remove the case's directories and DICOM file names from ``message``, since they often name the patient.

        Paths below ``directories`` become relative.
        """
        parents = (*directories, *(path.parent for path in self.channels.values()))
        replacements = {f"{parent}{os.sep}": "" for parent in parents}
        replacements |= {str(directory): "the directory" for directory in directories}
        if not self.channels:
            replacements |= {str(entry): f"A file of {self.name}" for entry in self._entries}
            replacements |= {str(path): self.name for path in [self.source, *self.files]}
        paths = sorted((path for path in replacements if len(path) > 2), key=len, reverse=True)
        zip_member = r"(?:.*\.(?i:zip))?" if self.problem else ""
        pattern = rf"(?<!\w)({'|'.join(map(re.escape, paths))}){zip_member}"
        return re.sub(pattern, lambda match: replacements[match[1]], message)


def format_error(error: Exception) -> str:
    """Return the message of ``error``, with an ``OSError``'s path unquoted so that ``redact_paths`` matches it."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"


def find_cases(source: CaseSource, series: Sequence[str] = (), raster_suffix: str | None = None) -> list[Case]:
    """Return the images directly in ``source`` and the DICOM series at any depth below it, or the case of that file.

    ``series`` selects the DICOM series that match one of its items: a number, a modality, a case name, or a substring
    of the description. ``raster_suffix`` restricts the search to PNG, BMP or TIFF files with that extension.
    """
    if isinstance(source, Mapping):
        cases = [_create_case(name, expand_paths(files)) for name, files in source.items()]
    else:
        cases = _search_path(expand_path(source), raster_suffix)
    if series and not (cases := [case for case in cases if any(_matches_series(case, text) for text in series)]):
        raise UserError(
            f"No DICOM series in {source} matches series={format_truncated_list(series)}. Expected the number, "
            "modality, case name or description of one (--dry-run lists them)."
        )
    cases_by_name: dict[str, Case] = {}
    for case in cases:
        if (other := cases_by_name.setdefault(case.name.casefold(), case)) is not case:
            raise UserError(f"{other.source} and {case.source} would both be saved as {case.name}. Rename one.")
    return cases


def find_single_case(path: Path, raster_suffix: str | None = None) -> Case:
    case, *others = find_cases(path, raster_suffix=raster_suffix)
    if others:
        raise UserError(f"scan={path} contains {1 + len(others)} scans, expected one.")
    return case


def _create_case(name: str, files: list[Path]) -> Case:
    if not files or Path(name).name != name or not name or is_hidden_or_system_file(name):
        raise UserError(f"source maps {name!r} to {len(files)} file(s). Expected a visible file name and at least one.")
    return Case(_truncate_name(name), files[0].absolute(), dict(enumerate(file.absolute() for file in files)))


def _search_path(source: Path, raster_suffix: str | None) -> list[Case]:
    if not source.exists():
        raise UserError(f"The input {source} does not exist. Check the path.")
    source = source.absolute()
    directory = source if source.is_dir() else source.parent
    stems = {path: _get_stem(path.name, raster_suffix) for path in sorted(directory.iterdir()) if not path.is_dir()}
    cases = _group_channels({path: stem for path, stem in stems.items() if stem})
    if source != directory:
        cases = [case for case in cases if source in case.files]
    if raster_suffix is None and (source == directory or not cases):
        cases += _find_dicom_cases(source)
    if not cases:
        formats = f"{raster_suffix} files" if raster_suffix else "NIfTI, NRRD or MHA files, or a tree of DICOM files"
        raise UserError(f"There is no scan in {source}. Expected a scan, or a directory that contains {formats}.")
    return cases


def _get_stem(name: str, raster_suffix: str | None) -> str | None:
    if raster_suffix is None:
        return get_image_stem(name)
    is_raster = name.lower().endswith(raster_suffix) and not is_hidden_or_system_file(name)
    return name[: -len(raster_suffix)] if is_raster else None


def _group_channels(stems: dict[Path, str]) -> list[Case]:
    """Four final digits are a channel index only if channel 0000 exists. Otherwise they are part of the case name."""
    indexed_names = {name for name, channel in map(split_channel, stems.values()) if channel == 0}
    groups: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for path, stem in stems.items():
        name, channel = split_channel(stem)
        if channel is not None and name in indexed_names:
            group = path.name[len(stem) :].lower()
        else:
            name, channel, group = stem, 0, path.name
        groups[name, path.name if channel in groups.get((name, group), {}) else group][channel] = path
    return [Case(_truncate_name(name), channels[min(channels)], channels) for (name, _), channels in groups.items()]


def _truncate_name(name: str) -> str:
    """Shorten ``name`` if appending ``.nii.gz`` would exceed the file name limit of 255 bytes."""
    if len(encoded := os.fsencode(name)) <= 255 - len(".nii.gz"):
        return name
    return f"{encoded[:200].decode(errors='ignore')}~{zlib.crc32(encoded):08x}"


def _find_dicom_cases(source: Path) -> list[Case]:
    unreadable: list[Case] = []
    entries = [entry for entry in _list_entries(source, unreadable) if not get_image_stem(entry.name)]
    unreadable = [case for case in unreadable if case.source.parent != source or not get_image_stem(case.source.name)]
    if not entries:
        return unreadable
    from nnunet_ext.imaging.dicom.discovery import find_series  # pydicom is slow to import

    return [Case(f"series_{series.key}", series.source, series=series) for series in find_series(entries)] + unreadable


def _list_entries(path: Path, unreadable: list[Case]) -> list[FileEntry]:
    """List the files below ``path``. A corrupt zip or an inaccessible directory is appended to ``unreadable``."""
    try:
        return list(walk_files(path))
    except (UserError, OSError) as error:
        if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            children = sorted(child for child in path.iterdir() if not is_hidden_or_system_file(child.name))
            return [entry for child in children for entry in _list_entries(child, unreadable)]
        unreadable.append(Case(f"unreadable_{zlib.crc32(os.fsencode(path)):08x}", path, problem=format_error(error)))
        return []


def _matches_series(case: Case, text: str) -> bool:
    if case.series is None:
        return case.problem is not None
    return text.casefold() == case.name or case.series.matches_filter(text)
