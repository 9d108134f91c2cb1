"""Discovery of the scans and masks in a user's directories, before they are paired."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_ext.dataset_conversion.directory.path_parser import ParsedPath
from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.dicom import read_series
from nnunet_ext.imaging.dicom.discovery import Annotation, find_dicom
from nnunet_ext.imaging.dicom.series import Series
from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.mask_alignment import ScanSpace
from nnunet_ext.imaging.reading import convert_to_mask, get_image_stem, read_stored, read_stored_channels
from nnunet_ext.imaging.reading.raster import find_spacing_file, get_raster_stem, is_tiff_volume
from nnunet_ext.imaging.slice_stack import remove_shear


@dataclass(frozen=True, eq=False)
class SourceFile:
    """An image file or a DICOM series."""

    source: FileEntry | Series
    relative_path: str  # relative to the source directory, with forward slashes
    parsed_path: ParsedPath

    @property
    def entry(self) -> FileEntry | None:
        return self.source if isinstance(self.source, FileEntry) else None

    @property
    def series(self) -> Series | None:
        return self.source if isinstance(self.source, Series) else None

    @property
    def is_tiff(self) -> bool:
        return bool(self.entry and get_raster_stem(self.entry.name))

    @property
    def has_spacing(self) -> bool:
        return not (self.entry and self.is_tiff and find_spacing_file(self.entry) is None)

    def read_scan(self) -> tuple[list[sitk.Image], ScanSpace]:
        """Read the channels onto a regular grid."""
        if isinstance(self.source, Series):
            return [read_series(self.source)], ScanSpace.from_stack(self.source.create_stack())
        stored = read_stored_channels(self.source)
        channels = [remove_shear(channel, self) for channel in stored]
        return channels, ScanSpace.from_file(Grid.from_image(stored[0]), Grid.from_image(channels[0]))

    def read_mask(self, space: ScanSpace) -> np.ndarray:
        """Read a label map onto the grid of its scan."""
        image = read_series(self.source) if isinstance(self.source, Series) else read_stored(self.source)
        array, grid = sitk.GetArrayFromImage(convert_to_mask(image, self)), Grid.from_image(image)
        if self.is_tiff:  # It has no origin, so it cannot be a crop. Without a spacing file, it has that of its scan.
            grid = grid if self.has_spacing else Grid(grid.size, space.grid.affine)
            return reorient_array(array, grid, space.grid, self)
        return space.align_mask(array, grid, self)

    def __str__(self) -> str:
        return str(self.source)


def find_source_files(
    sources: Sequence[Path], masks: Sequence[Path], channels: Sequence[str]
) -> tuple[list[SourceFile], list[Annotation]]:
    """Find images and annotations. With ``masks``, only images there are masks. Without, each path's tokens decide.

    TIFF volumes count only if there is no other image, since otherwise they are probably previews.
    """
    sources, masks = ([Path(os.path.abspath(path)) for path in paths] for paths in (sources, masks))
    roots = {entry: root for root in (*sources, *masks) for entry in walk_files(root)}
    inventory = find_dicom(sorted(entry for entry in roots if not get_image_stem(entry.name)))
    annotated_uids = {uid for annotation in inventory.annotations for uid in annotation.series_uids}
    images: list[FileEntry | Series] = [entry for entry in sorted(roots) if get_image_stem(entry.name)]
    images += inventory.series

    files = []
    for image in images or filter(is_tiff_volume, sorted(roots)):
        if isinstance(image, Series):
            root, path = roots[(image.entries or list(image.read_errors))[0]], image.source
        else:
            root, path = roots[image], image.path
        *parents, name = _get_path_components(path, root, sources, masks)
        stem = get_image_stem(name) or get_raster_stem(name) or name
        parsed_path = ParsedPath.parse([*parents, stem], channels if len(channels) > 1 else ())
        if masks:
            parsed_path = replace(parsed_path, is_mask=root in masks)
        elif isinstance(image, Series) and image.uid in annotated_uids:
            parsed_path = replace(parsed_path, is_mask=False)
        files.append(SourceFile(image, "/".join([*parents, name]), parsed_path))
    return _parse_channel_suffixes(files), inventory.annotations


def _get_path_components(path: Path, root: Path, sources: Sequence[Path], masks: Sequence[Path]) -> list[str]:
    """Return ``path`` relative to ``root``, including the root's name if it is one of several, as in ``p1 p2``."""
    if root in masks and len(masks) > 1:
        root = next((source for source in sources if root.is_relative_to(source)), root)
    if path == root or len(sources if root in sources else masks) > 1:
        root = root.parent
    return list(path.relative_to(root).parts) if path.is_relative_to(root) and path != root else [path.name]


def _parse_channel_suffixes(files: list[SourceFile]) -> list[SourceFile]:
    """Interpret ``x_0001`` as a channel if there is an ``x_0000``, and no mask is named ``x_0001`` too."""
    mask_keys = {file.parsed_path.key for file in files if file.parsed_path.is_mask}
    suffixed = {
        file: parsed_path
        for file in files
        if file.entry and not file.parsed_path.is_mask and (parsed_path := file.parsed_path.split_channel_suffix())
    }
    case_keys = {parsed_path.key for parsed_path in suffixed.values() if parsed_path.channel == 0}
    case_keys -= {parsed_path.key for file, parsed_path in suffixed.items() if file.parsed_path.key in mask_keys}
    return [
        replace(file, parsed_path=suffixed[file]) if file in suffixed and suffixed[file].key in case_keys else file
        for file in files
    ]
