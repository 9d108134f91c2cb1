"""Finds the predicted masks in a directory: its own, or the validation masks of an nnU-Net fold or model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_ext.formats.case_files import find_masks
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import ALL_FOLD, read_fold_record
from nnunet_ext.formats.provenance import METADATA_DIRECTORY, parse_schema
from nnunet_ext.imaging.lesions import LabelProfiles
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json


@dataclass(frozen=True)
class PredictionSource:
    """The masks of one training run.

    Attributes:
        directory: The directory of the masks, or the model directory if they are validation masks.
        masks: The path of each case's mask.
        folds: The fold directories that validated on these cases. Empty for any other directory of masks.
        dataset_json: That of the model. nnU-Net copies it into model and prediction directories.
    """

    directory: Path
    masks: dict[str, Path]
    folds: list[Path]
    dataset_json: DatasetJson | None

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        folds = _find_validated_folds(directory.resolve())
        masks = {} if folds else find_masks(directory)
        for fold in folds:
            for case, path in find_masks(fold / "validation").items():
                if masks.setdefault(case, path) != path:
                    raise UserError(f"{masks[case]} and {path} are the same case. Pass one fold directory instead.")
        directory = folds[0].parent if folds else directory
        path = directory / "dataset.json"
        return cls(directory, masks, folds, DatasetJson.read(path) if path.exists() else None)

    @property
    def is_biased(self) -> bool:
        """Whether the masks are of training cases."""
        return any(fold.name == f"fold_{ALL_FOLD}" for fold in self.folds)

    def read_label_profiles(self) -> LabelProfiles | None:
        """Return the recorded statistics of the training masks, if there are any."""
        if (path := self.directory / METADATA_DIRECTORY / "label_profiles").exists():  # written by ``predict``
            return parse_schema(read_json(path), LabelProfiles, path)
        record = read_fold_record(self.folds[0]) if self.folds else None
        return record.facts.label_profiles if record else None


def derive_source_names(sources: Sequence[PredictionSource]) -> list[str]:
    """Name each source by its directory or, if those names are ambiguous, by the path components that differ."""
    paths = [Path(os.path.abspath(source.directory)).parts for source in sources]
    if len({path[-1] for path in paths}) == len(set(paths)):
        names = [path[-1] for path in paths]
    else:
        start, end = (len(os.path.commonprefix([path[::step] for path in paths])) for step in (1, -1))  # noqa: RUF071
        names = ["/".join(path[start : len(path) - end]) or path[-1] for path in paths]
    return [f"{name} ({index + 1})" if names.count(name) > 1 else name for index, name in enumerate(names)]


def _find_validated_folds(directory: Path) -> list[Path]:
    """Return the folds with a finished validation in a model, fold or validation directory."""
    fold = directory.parent if directory.name == "validation" else directory
    candidates = [fold] if fold.name.startswith("fold_") else sorted(directory.glob("fold_*/"))
    finished = [path for path in candidates if (path / "validation" / "summary.json").exists()]
    if candidates and not finished and candidates != [fold]:
        raise UserError(f"No fold in {directory} has a finished validation. Run nnUNetv2_train with --val first.")
    return [path for path in finished if path.name != f"fold_{ALL_FOLD}"] or finished
