"""The report options that follow from the training of a model."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from nnunet_ext.formats.plans import get_intensity_properties
from nnunet_ext.inference.jobs.case_report import CaseReporter
from nnunet_ext.inference.measurement.label_context import LabelContext

if TYPE_CHECKING:
    from nnunet_ext.inference.model import Model


def create_reporter(models: Sequence["Model"], organs: Sequence[str] | None) -> CaseReporter:
    """An ensemble gets the mean of its members' validation Dice. The overlay shows the window that a CT model sees."""
    from nnunet_ext.inference.model.training_metadata import SIZE_UNITS, merge_size_ranges  # imports torch

    model, window = models[0], None
    if model.configuration.normalization_schemes[0] == "CTNormalization":
        intensities = get_intensity_properties(model.plans.plans)["0"]
        window = intensities["percentile_00_5"], intensities["percentile_99_5"]
    folds = [facts for member in models for facts in member.facts.values()]
    # A rare label may be in the training masks of only some folds.
    profiles = {name: profile for facts in folds for name, profile in facts.label_profiles.items()}
    profiles |= model.label_profiles or {}
    size_ranges = {unit: merge_size_ranges(folds, unit) for unit in SIZE_UNITS}
    scores = {
        name: [m.validation_dice[name] for m in models if name in m.validation_dice]
        for name in model.dataset.labels.structures
    }
    dice = {name: fmean(values) for name, values in scores.items() if values}
    return CaseReporter(LabelContext(model.dataset.labels, organs, profiles, size_ranges, dice), window)
