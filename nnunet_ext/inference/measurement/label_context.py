"""What is known about a model's labels besides a mask: which are organs, and when a prediction is implausible."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.lesions import (
    LabelProfile,
    LabelProfiles,
    OrganMap,
    compute_mask_statistics,
    pool_mask_statistics,
    resolve_organs,
)
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan
from nnunet_ext.inference.measurement.volumetry import VolumeRow

MIN_VALIDATION_DICE = 0.1  # Below this, the model has not learned a label.
_OUTLIER_FACTOR = 2  # times the largest size in training, or its reciprocal times the smallest


@dataclass(frozen=True)
class LabelContext:
    """Each dictionary is keyed by label name, and is empty if its content is unknown.

    Attributes:
        labels: The labels or regions to measure.
        organs: The user's override, as ``resolve_organs`` takes it.
        profiles: The statistics of the training masks, or else of all masks that are measured.
        size_ranges: By unit (``volume_ml`` or ``area_mm2``) and label, the minimum and maximum size in training.
        validation_dice: The model's Dice score in its own validation.
    """

    labels: Labels
    organs: Sequence[str] | None = None
    profiles: LabelProfiles = field(default_factory=dict)
    size_ranges: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)
    validation_dice: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        resolve_organs(self.labels.structures, organs=self.organs)  # Reject an unknown name before any case is read.

    def find_organs(self, scan: LabeledScan) -> OrganMap:
        """Apply ``resolve_organs``. Without ``profiles``, the mask of ``scan`` tells which label is inside which."""
        structures = self.labels.structures
        if self.profiles:
            return resolve_organs(structures, self.profiles, organs=self.organs)
        recorded = {
            name: LabelProfile(1.0, maximum / minimum)
            for ranges in self.size_ranges.values()
            for name, (minimum, maximum) in ranges.items()
            if minimum
        }
        observed = pool_mask_statistics([compute_mask_statistics(scan.mask, structures, ignore=self.labels.ignore)])
        organs = resolve_organs(structures, recorded, observed, self.organs)
        if len(organs) == 1:  # A lesion label that is absent is taken to belong to the only organ, for a burden of 0.
            observed |= dict.fromkeys(
                structures.keys() - observed.keys() - organs.keys(), LabelProfile(0, None, *organs)
            )
            organs = resolve_organs(structures, recorded, observed, self.organs)
        return organs

    def find_doubts(self, volumes: Sequence[VolumeRow]) -> list[str]:
        """Return a sentence for each label that the model has not learned, and for each implausible size."""
        doubts = []
        for row in volumes:
            name = row["label"]
            if (dice := self.validation_dice.get(name, 1)) < MIN_VALIDATION_DICE:
                doubts.append(f"The model has not learned {name}: its validation Dice is {dice:.2f}.")
            elif self.profiles and name not in self.profiles:
                doubts.append(f"The model has not learned {name}: no training mask contains it.")
            unit = "volume_ml" if "volume_ml" in row else "area_mm2"
            size = row.get("volume_ml", row.get("area_mm2", row["voxels"]))  # nnU-Net takes a PNG's pixel as 1 mm.
            if name in self.size_ranges.get(unit, ()):
                minimum, maximum = self.size_ranges[unit][name]
                # A lesion may be arbitrarily small, or absent.
                if size > _OUTLIER_FACTOR * maximum or (row["type"] == "organ" and size < minimum / _OUTLIER_FACTOR):
                    symbol = unit.partition("_")[2]
                    doubts.append(f"{name} is {size:.5g} {symbol}, and {minimum:.4g} to {maximum:.4g} in training.")
        return doubts
