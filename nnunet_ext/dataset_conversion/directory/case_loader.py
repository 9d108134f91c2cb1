"""Loading of one case of a user's cohort: its channels, and one label map merged from all its masks."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import SimpleITK as sitk

from nnunet_ext.dataset_conversion.directory.cohort import CohortCase, MaskFile
from nnunet_ext.dataset_conversion.directory.file_discovery import SourceFile
from nnunet_ext.dataset_conversion.directory.labels import LabelMap, find_label_values
from nnunet_ext.dataset_conversion.writer import CaseData
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.dicom.structures import read_structures
from nnunet_ext.imaging.geometry import align_to_reference, create_image_like
from nnunet_ext.imaging.hounsfield import check_hounsfield, has_air, looks_like_hounsfield
from nnunet_ext.imaging.mask_alignment import ScanSpace
from nnunet_ext.imaging.mask_crops import MaskCrop
from nnunet_ext.imaging.slicer_segmentation import read_slicer_segments
from nnunet_ext.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class CaseLoader:
    labels: LabelMap
    channels: Sequence[str]
    is_channel_inferred: bool
    is_hounsfield: Sequence[bool]  # by channel. Users also name PET "CT", to have it normalized over the dataset.
    dimension: int
    observed_values: list[int] = field(default_factory=list)  # each label value, once per training case that has it

    @classmethod
    def from_first_case(cls, case: CohortCase, labels: LabelMap, channels: Sequence[str]) -> Self:
        """Create a loader that expects the dimension, modality and intensity scale of ``case`` in every case."""
        images, files, _ = _read_channels(case, channels)
        names = channels or [_infer_channel_name(files[0], images[0])]
        is_hounsfield = [
            name.casefold() == "ct" and (_infer_channel_name(file, image) == "CT" or looks_like_hounsfield(image))
            for name, file, image in zip(names, files, images, strict=True)
        ]
        return cls(labels, names, not channels, is_hounsfield, images[0].GetDimension())

    def load(self, case: CohortCase) -> CaseData:
        images, files, space = _read_channels(case, self.channels)
        self._validate_channels(images, files)
        for scan in case.scans:
            if scan.series and (note := scan.series.note):
                logger.info("%s: %s", case.name, note)
        mask = None
        if case.masks:
            array = self._read_label_map(case, space)
            mask = create_image_like(array, images[0])
            if not case.is_test:
                self.observed_values.extend(find_label_values(array))
        return CaseData(images, mask, case.patient, has_spacing=files[0].has_spacing)

    def _validate_channels(self, images: Sequence[sitk.Image], files: Sequence[SourceFile]) -> None:
        if (dimension := images[0].GetDimension()) != self.dimension:
            raise UserError(
                f"{files[0]} is {dimension}D, and the first scan {self.dimension}D. Convert them separately."
            )
        if self.is_channel_inferred and (modality := _infer_channel_name(files[0], images[0])) != self.channels[0]:
            raise UserError(
                f"{files[0]} appears to have the modality {modality!r}, and the first scan {self.channels[0]!r}. "
                "Convert them separately, or name the channel (--channels)."
            )
        for name, is_hounsfield, image, file in zip(self.channels, self.is_hounsfield, images, files, strict=True):
            if is_hounsfield:
                check_hounsfield(image, file)
            elif name.casefold() == "ct" and has_air(image):
                raise UserError(f"{file} is in Hounsfield units, and the first scan is not. Use one scale for all.")

    def _read_label_map(self, case: CohortCase, space: ScanSpace) -> np.ndarray:
        first = case.masks[0]
        if isinstance(first.source, SourceFile) and first.is_label_map:
            return self.labels.renumber_mask(first.source.read_mask(space), first.source)
        crops = [crop for mask in case.masks for crop in self._read_crops(mask, space)]
        return self.labels.merge_structures(crops, space.grid.size[::-1], case.scans[0])

    def _read_crops(self, mask: MaskFile, space: ScanSpace) -> Iterator[MaskCrop]:
        names = list(filter(self.labels.includes_source, mask.structures))
        if not names:
            return
        if isinstance(mask.source, FileEntry):
            yield from read_structures(mask.source, space.grid, names, space.slice_origins)
        elif mask.segments and mask.source.entry:
            segments = [segment for segment in mask.segments if segment.name in names]
            yield from read_slicer_segments(mask.source.entry, segments, space)
        else:
            array = mask.source.read_mask(space)
            if len(values := find_label_values(array)) > 1:
                raise UserError(
                    f"{mask.source} is named as the single structure {names[0]!r}, but contains {len(values)} values. "
                    "If it is a label map, specify only values (--labels), as in liver=1 tumor=2."
                )
            if values:
                yield MaskCrop.from_mask(names[0], array > 0)


def _read_channels(case: CohortCase, names: Sequence[str]) -> tuple[list[sitk.Image], list[SourceFile], ScanSpace]:
    """Return the channels on the grid of the first, the file of each, and the space in which masks are aligned."""
    images, space = case.scans[0].read_scan()
    files = [case.scans[0]] * len(images)
    for file in case.scans[1:]:
        channels = [align_to_reference(channel, images[0], file) for channel in file.read_scan()[0]]
        images, files = images + channels, files + [file] * len(channels)
    if len(images) != max(len(names), 1):
        raise UserError(
            f"{files[0]} has {len(images)} channels or time points (a 4D or vector image), expected "
            f"{max(len(names), 1)}. Name each channel (--channels), or save each time point as a separate case."
        )
    return images, files, space


def _infer_channel_name(file: SourceFile, image: sitk.Image) -> str:
    return file.series.modality if file.series else "CT" if looks_like_hounsfield(image) else "image"
