"""3D Slicer's ``.seg.nrrd`` format: named segments, which are stored in several layers if they overlap."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.input_validation import make_corrupt_file_error
from nnunet_ext.imaging.mask_alignment import ScanSpace
from nnunet_ext.imaging.mask_crops import MaskCrop
from nnunet_ext.imaging.reading.itk_files import MAX_HEADER_BYTES, read_with_itk


class SlicerSegment(NamedTuple):
    name: str
    layer: int
    value: int  # within its layer

    @property
    def is_unnamed(self) -> bool:
        """Whether it has the default name that Slicer assigns to a new segment."""
        return bool(re.fullmatch(r"Segment[_ ]\d+", self.name))


def list_slicer_segments(entry: FileEntry) -> list[SlicerSegment]:
    """Return the segments in a file's header. The list is empty for any other image file."""
    if not entry.name.lower().endswith((".nrrd", ".nhdr")):
        return []
    fields_by_index: dict[int, dict[str, str]] = defaultdict(dict)
    with entry.open() as stream:
        while stream.tell() < MAX_HEADER_BYTES and (line := stream.readline(MAX_HEADER_BYTES).strip()):
            if match := re.fullmatch(r"Segment(\d{1,9})_(\w+):=(.*)", line.decode(errors="replace")):
                fields_by_index[int(match[1])][match[2]] = match[3]
    try:
        return [  # Before version 4.11, every segment had its own layer.
            SlicerSegment(
                fields.get("Name") or f"Segment_{index + 1}",
                int(fields.get("Layer", 0 if "LabelValue" in fields else index)),
                int(fields.get("LabelValue", 1)),
            )
            for index, fields in sorted(fields_by_index.items())
        ]
    except ValueError as error:
        raise make_corrupt_file_error(entry) from error


def read_slicer_segments(entry: FileEntry, segments: Sequence[SlicerSegment], space: ScanSpace) -> Iterator[MaskCrop]:
    """Yield each nonempty one of ``segments`` on the grid of its scan."""
    image = read_with_itk(entry)
    if image.GetNumberOfPixels() == 1:  # An empty segmentation omits the layers that its header lists.
        return
    layers = sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1)
    for segment in segments:
        if not 0 <= segment.layer < layers.shape[-1]:
            raise make_corrupt_file_error(entry)
        mask = (layers[..., segment.layer] == segment.value).view(np.uint8)
        mask = space.align_mask(mask, Grid.from_image(image), entry).view(bool)
        if mask.any():
            yield MaskCrop.from_mask(segment.name, mask)
