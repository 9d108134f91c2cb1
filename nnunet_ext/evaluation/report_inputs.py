"""The input of scoring and of the report: the references, and the models to compare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import SimpleITK as sitk

from nnunet_ext.evaluation.mask_io import read_label_image
from nnunet_ext.evaluation.settings import DEFAULT_COLUMNS
from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.lesions import LabelProfiles


@dataclass(frozen=True)
class Cost:
    """The resource usage of one fold. None means that a value was not recorded."""

    parameters: int | None = None
    steps: int | None = None
    training_seconds: float | None = None
    prediction_seconds_per_case: float | None = None
    peak_memory_bytes: int | None = None  # in training: in GPU memory, or in RAM on a CPU
    device: str | None = None


@dataclass(frozen=True)
class Curve:
    """The learning curves of one fold, each keyed by training step."""

    training_loss: Mapping[int, float]
    pseudo_dice: Mapping[int, float]


@dataclass(frozen=True)
class ComparedModel:
    """A row of the report. ``runs`` maps each independent training run to its predicted mask of each case."""

    name: str
    runs: Mapping[str, Mapping[str, Path]]
    cost: Cost | None = None
    curves: Sequence[Curve] = ()
    title: str = ""  # in tables and figures; by default the name
    modules: Mapping[str, bool] = field(default_factory=dict)  # the check marks of a paper's ablation table
    adjustments: Mapping[str, Sequence[Callable[[sitk.Image], sitk.Image]]] = field(default_factory=dict)  # by run
    is_ensemble: bool = False  # of the other models

    def read_prediction(self, run: str, case: str, labels: Labels | None, reference: sitk.Image) -> sitk.Image:
        """Read a predicted mask and apply the run's ``adjustments``."""
        mask = read_label_image(self.runs[run][case], labels, reference)
        for adjust in self.adjustments.get(run, ()):
            mask = adjust(mask)
        return mask


@dataclass(frozen=True)
class ReportInputs:
    """The first model is the baseline. ``patients`` and ``images`` are keyed by case, like ``references``."""

    title: str
    references: Mapping[str, Path]
    models: Sequence[ComparedModel]
    labels: Labels | None = None
    patients: Mapping[str, str] = field(default_factory=dict)
    images: Mapping[str, Path] = field(default_factory=dict)
    annotations: Path | None = None
    notes: Sequence[str] = ()
    excluded_cases: Mapping[str, str] = field(default_factory=dict)  # the reason for each case
    shared: str = ""  # what all models have in common
    training: str = ""  # the sentences on training in the methods paragraph
    columns: Sequence[str] = DEFAULT_COLUMNS  # of the score tables
    setup: str = ""  # the loss and the departures from the default plans, for the caption of table.tex
    label_profiles: LabelProfiles | None = None  # of the training masks
