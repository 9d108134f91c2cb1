"""Discovery of the files in a download, which may be zipped, extracted, both or incomplete."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import SimpleITK as sitk

from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.hounsfield import check_hounsfield
from nnunet_ext.utils.errors import UserError

_MAX_LISTED_RANGES = 20
_CHUNK_SIZE = 2**20

logger = logging.getLogger(__name__)


def list_files(sources: Sequence[Path]) -> list[FileEntry]:
    """Return the files of all sources. Paths are absolute, since a parent directory's name can identify a file."""
    return [entry for source in sources for entry in walk_files(Path(os.path.abspath(source)))]


def build_file_index[Key](entries: Iterable[FileEntry], key: Callable[[FileEntry], Key | None]) -> dict[Key, FileEntry]:
    """Return one entry for each key except None. Of several copies, the one in the fewest archives is selected."""
    copies_by_key: dict[Key, list[FileEntry]] = defaultdict(list)
    for entry in entries:
        if (value := key(entry)) is not None:
            copies_by_key[value].append(entry)
    index = {}
    for value, copies in copies_by_key.items():
        index[value], *others = sorted(copies, key=lambda entry: len(entry.members))
        for other in others:
            if difference := _find_difference(index[value], other):
                raise UserError(
                    f"{index[value]} and {other} are copies of one file, but differ in {difference}. If one is "
                    "truncated, delete it. Otherwise pass a source that contains only one of them."
                )
    return index


def _find_difference(first: FileEntry, second: FileEntry) -> str | None:
    if first.size != second.size:
        return "size"
    if len(first.members) != len(second.members):  # an archive member and its extracted copy
        return None
    with first.open() as one, second.open() as other:  # An uncompressed mask keeps its size when it is edited.
        is_equal = all(one.read(_CHUNK_SIZE) == other.read(_CHUNK_SIZE) for _ in range(0, first.size, _CHUNK_SIZE))
    return None if is_equal else "content"


def validate_ct_volume(scan: sitk.Image, name: object) -> sitk.Image:
    """Return ``scan``. Raise a UserError unless it is 3D and in Hounsfield units."""
    if scan.GetDimension() != 3:
        raise UserError(f"{name} is a single slice, expected a volume. Download it again.")
    check_hounsfield(scan, name)
    return scan


def make_not_found_error(sources: Sequence[Path], entries: Iterable[FileEntry], expected: str) -> UserError:
    archives = [entry for entry in entries if entry.name.lower().endswith((".tar", ".tar.gz", ".tgz", ".7z", ".rar"))]
    hint = f"Extract {archives[0]} first: only zip archives are read." if archives else "Check the path."
    return UserError(f"{', '.join(map(str, sources))}: found no {expected}. {hint}")


def report_missing(item_name: str, expected: Iterable[int], available: Collection[int]) -> None:
    if missing := [number for number in expected if number not in available]:
        logger.warning("Converting a partial download. Missing %s: %s.", item_name, format_ranges(missing))


def format_ranges(numbers: Iterable[int]) -> str:
    """Format integers as ranges, such as ``0-3, 7`` for 0, 1, 2, 3 and 7."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MAX_LISTED_RANGES])
    omitted_count = sum(map(len, runs[_MAX_LISTED_RANGES:]))
    return f"{text} and {omitted_count} more" if omitted_count else text
