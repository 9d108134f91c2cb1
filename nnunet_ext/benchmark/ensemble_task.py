"""The task that averages the saved probabilities of several models, as ``nnUNetv2_ensemble`` does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_ext.benchmark.derived_masks import find_derived_masks, replace_derived_masks
from nnunet_ext.benchmark.tasks import Task
from nnunet_ext.evaluation.mask_io import read_label_image
from nnunet_ext.evaluation.probabilities import get_probability_path, read_probabilities
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_bytes_digest
from nnunet_ext.imaging.geometry import Grid, create_image_like, reorient_array
from nnunet_ext.imaging.reading import write_image
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.progress import track_progress


class EnsembleMember(NamedTuple):
    """A model's mask of each case, and whether its reader reorients the scans and therefore its probabilities."""

    masks: dict[str, Path]
    is_reoriented: bool


@dataclass(frozen=True)
class EnsembleTask(Task):
    """With ``npz``, the mean probabilities are saved too."""

    directory: Path
    members: tuple[EnsembleMember, ...]
    dataset_json: DatasetJson
    npz: bool
    uses_gpu = False

    @property
    def target(self) -> Path:
        return self.directory

    def find_masks(self) -> dict[str, Path]:
        return find_derived_masks(self.directory, self._describe_sources())

    def is_done(self) -> bool:
        return self.find_masks().keys() == self.members[0].masks.keys()

    def run(self) -> None:
        cases = self.members[0].masks
        with replace_derived_masks(self.directory, self._describe_sources()) as directory:
            for case in track_progress(cases, "Averaging", len(cases)):
                image, probabilities = self._average_probabilities(case)
                write_image(create_image_like(self._assign_labels(probabilities), image), directory / f"{case}.nii.gz")
                if self.npz:
                    np.savez_compressed(directory / f"{case}.npz", probabilities=probabilities)

    def _average_probabilities(self, case: str) -> tuple[sitk.Image, np.ndarray]:
        """Return the first member's mask, and the mean with shape (channels, *array shape of that mask)."""
        labels = self.dataset_json.labels
        channel_count = len(labels.entries) if labels.has_regions else len(labels.values)
        first = read_label_image(self.members[0].masks[case], labels)
        total = np.zeros((channel_count, *first.GetSize()[::-1]), np.float32)
        for masks, is_reoriented in self.members:
            mask, path = read_label_image(masks[case], labels, first), get_probability_path(masks[case])
            probabilities = read_probabilities(path, mask, channel_count, labels.has_regions, is_reoriented)
            if len(probabilities) != channel_count:
                raise UserError(f"{path} has {len(probabilities)} channels, expected {channel_count}. Delete it.")
            for channel_total, channel in zip(total, probabilities, strict=True):
                channel_total += reorient_array(channel, Grid.from_image(mask), Grid.from_image(first), path)
        return first, np.divide(total, len(self.members), out=total)

    def _assign_labels(self, probabilities: np.ndarray) -> np.ndarray:
        if not self.dataset_json.labels.has_regions:
            return probabilities.argmax(axis=0).astype(np.uint16)
        mask = np.zeros(probabilities.shape[1:], np.uint16)
        for value, channel in zip(self.dataset_json.content["regions_class_order"], probabilities, strict=True):
            mask[channel > 0.5] = value
        return mask

    def _describe_sources(self) -> dict[str, Any]:
        digests = {
            case: [compute_bytes_digest(get_probability_path(masks[case])) for masks, _ in self.members]
            for case in self.members[0].masks
        }
        return {"members": digests, "probabilities": self.npz}
