"""The schema of a fold's provenance record, and reading it. ``datasets.fold_provenance`` writes it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import (
    compute_bytes_digest,
    compute_checkpoint_digest,
    get_voxel_digest,
    upgrade_digest,
)
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.plans import Plans, get_model_settings
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.imaging.geometry import is_orientation
from nnunet_ext.imaging.hounsfield import IntensityProfile
from nnunet_ext.imaging.lesions import LabelProfiles
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.utils.files import read_json

FOLD_RECORD_FILE = "made_from.json"
LOSSES_FILE = "losses.csv"  # Each line has a step and the mean loss since the previous line.
ALL_FOLD = "all"  # nnU-Net's fold that trains on every case
PRETRAINED_SOURCE = "pretrained weights"
_VALIDATION_RECORD_FILE = "validation_made_from.json"

SizeRanges = dict[str, tuple[float, float]]


class FoldFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    """The metadata of a fold. It names no case, so it can be shared with the model.

    Attributes:
        started: When training started, in ISO 8601.
        revisions: The revisions of the trainer. There are two if the run was resumed after an upgrade.
        versions: The versions of nnunet-ext, nnU-Net and torch.
        cases_measured: The number of training cases on which the following statistics are based.
        orientations: The number of training cases in each orientation, such as ``{"RAS": 104}``.
        volume_ml: For each label, its minimum and maximum volume in the cases that contain it.
        area_mm2: The same for 2D images.
        label_profiles: For each label, the statistics that distinguish an organ from a lesion.
        intensity_profiles: For each channel, the statistics of the whole scans. Empty if no raw scan was available.
    """

    started: str | None = None
    revisions: list[int] = []
    versions: dict[str, str] = {}
    cases_measured: int = 0
    orientations: dict[str, Annotated[int, msgspec.Meta(gt=0)]] = {}
    volume_ml: SizeRanges = {}
    area_mm2: SizeRanges = {}
    label_profiles: LabelProfiles = {}
    intensity_profiles: list[IntensityProfile] = []

    def __post_init__(self) -> None:
        if invalid := [code for code in self.orientations if not is_orientation(code)]:
            raise ValueError(f"orientations has the key {invalid[0]!r}, expected an orientation such as 'RAS'")
        for unit, ranges in (("volume_ml", self.volume_ml), ("area_mm2", self.area_mm2)):
            for name, (minimum, maximum) in ranges.items():
                if not 0 <= minimum <= maximum:
                    raise ValueError(f"{unit}[{name!r}] must satisfy 0 <= min <= max, got ({minimum}, {maximum})")

    def to_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))


@dataclass(frozen=True)
class FoldRecord(Provenance):
    """The inputs of a fold's training. ``result`` is set only for trainers that do not write the record themselves."""

    facts: FoldFacts = field(default_factory=FoldFacts)

    def get_training_voxel_digests(self) -> set[str]:
        """Return the voxel digest of each training case's first channel. A legacy digest is returned as it is."""
        images = self.sources.get("images", {})
        return {get_voxel_digest(images[case][0]) for case in self.sources.get("training cases", ()) if case in images}


def read_fold_record(fold_directory: Path) -> FoldRecord | None:
    """Return the fold's record, or None if it has none or another program has since replaced its weights."""
    if not (record := FoldRecord.read(fold_directory / FOLD_RECORD_FILE)):
        return None
    if record.result and (checkpoint := find_checkpoint(fold_directory)):
        current = compute_checkpoint_digest(checkpoint)
        if upgrade_digest(record.result, checkpoint, current) != current:
            return None
    if record.format == 1 and record.sources.get("label values", [None])[-1] is not None:
        # Format 1 recorded the sizes of sparse annotations as those of the structures.
        return replace(record, facts=msgspec.structs.replace(record.facts, volume_ml={}, area_mm2={}))
    return record


def get_model_sources(plans: Plans, configuration: str, dataset: DatasetJson) -> dict[str, Any]:
    """Return the sources that all folds of a model share. The location of the preprocessed data is not one."""
    settings = get_model_settings(plans, configuration)
    settings.pop("data_identifier", None)
    return {"plans": settings, **dataset.get_sources()}


def read_model_sources(model_directory: Path) -> dict[str, Any]:
    """Return ``get_model_sources`` of the model's ``plans.json`` and ``dataset.json``, or nothing without them."""
    plans_file, dataset_file = model_directory / "plans.json", model_directory / "dataset.json"
    if not plans_file.exists() or not dataset_file.exists():
        return {}
    configuration = ModelName.parse(model_directory.name).configuration
    return get_model_sources(read_json(plans_file), configuration, DatasetJson.read(dataset_file))


def record_validation(fold_directory: Path) -> None:
    """Record that the fold's ``validation/summary.json`` scores its current final weights."""
    if current := _describe_validation(fold_directory):
        current.write(fold_directory / _VALIDATION_RECORD_FILE)


def is_validation_current(fold_directory: Path) -> bool | None:
    """Return whether ``validation/summary.json`` scores the current final weights, or None if that is not recorded."""
    file = fold_directory / _VALIDATION_RECORD_FILE
    current = _describe_validation(fold_directory) if file.exists() else None
    if current and (record := Provenance.read(file, current.result)):
        return not record.find_changes(current.sources)
    return None


def _describe_validation(fold_directory: Path) -> Provenance | None:
    checkpoint, summary = find_checkpoint(fold_directory), fold_directory / "validation" / "summary.json"
    if not checkpoint or not summary.exists():
        return None
    return Provenance({"weights": compute_checkpoint_digest(checkpoint)}, result=compute_bytes_digest(summary))
