"""Computes a scan's mask through each stage of a cascade and each model of an ensemble."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.inference.model import Model, load_stages
from nnunet_ext.inference.predictor import Predictor, segment_jointly
from nnunet_ext.inference.scan_loader import Scan, reorient_view
from nnunet_ext.inference.settings import Settings
from nnunet_ext.inference.sliding_window.disk_buffers import DiskBuffer
from nnunet_ext.inference.sliding_window.input_resampling import PreparedScan
from nnunet_ext.inference.sliding_window.logit_resampling import assign_labels
from nnunet_ext.utils.errors import UserError, format_truncated_list


@dataclass(frozen=True)
class PreparedCase:
    scan: Scan
    inputs: list[PreparedScan]
    """For the first stage of each model. They are views of the scan's channels."""


@dataclass(frozen=True)
class SegmentationResult:
    mask: np.ndarray
    """(z, y, x) on the scan's grid."""
    probabilities: np.ndarray | None
    """(class, z, y, x) in the order of the first model's reader."""
    properties: dict[str, Any]
    agreement: dict[str, float]
    """By label name, the Dice score between passes (folds and mirrorings), pooled over all pairs and averaged over the
    models. A label is absent if no pass predicts it, or if there is only one pass."""


class EnsemblePredictor:
    """Averages the probabilities of ``models``. ``stages`` has, for each model, the predictors that run in sequence."""

    def __init__(self, models: Sequence[Model], settings: Settings, first_stage_is_given: bool = False) -> None:
        _validate_ensemble(models)
        self.models, self.settings = models, settings
        chains = [[model] if first_stage_is_given else load_stages(model) for model in models]
        self.stages = [[Predictor(stage, settings) for stage in chain] for chain in chains]

    def warm_up(self) -> None:
        """Build every backend. Call it in the thread that calls ``predict_case``, while another reads a scan."""
        for predictors in self.stages:
            for predictor in predictors:
                predictor.warm_up()

    def prepare_case(self, scan: Scan, previous_mask: np.ndarray | None = None) -> PreparedCase:
        """Do the host's part of the preprocessing, in any thread. ``previous_mask`` is a given first stage's."""
        return PreparedCase(scan, [self._prepare_input(scan, first, previous_mask) for first, *_ in self.stages])

    def predict_case(
        self, prepared: PreparedCase, temp_directory: Path | None = None, remaining_case_count: int = 1
    ) -> SegmentationResult:
        """Return the post-processed mask. An ensemble omits its models' own post-processing.

        ``remaining_case_count``, which includes this case, decides whether converting a network is worthwhile.
        """
        scan, first = prepared.scan, self.models[0]
        groups: dict[object, list[tuple[Predictor, PreparedScan]]] = defaultdict(list)
        for (predictor, *later_stages), inputs in zip(self.stages, prepared.inputs, strict=True):
            for following in later_stages:
                mask = segment_jointly([(predictor, inputs)], None, temp_directory, remaining_case_count)[0]
                mask = reorient_view(mask, self._get_grid(scan, predictor), scan.grid)
                predictor, inputs = following, self._prepare_input(scan, following, mask)
            axis_order = (*self._get_grid(scan, predictor).affine.flat, *predictor.model.plans.transpose_forward)
            groups[axis_order].append((predictor, inputs))

        # Models with another order of axes cannot share slabs, so their probabilities meet in temporary files.
        reader_grid, totals, scores = scan.get_reader_grid(first), [], list[dict[str, float]]()
        shape = (first.labels.num_segmentation_heads, *(1, *reader_grid.size[::-1])[-3:])
        for members in groups.values():
            grid, views = self._get_grid(scan, members[0][0]), None
            if self.settings.save_probabilities or len(groups) > 1:
                totals.append(DiskBuffer(shape, np.float32, temp_directory).map_array())
                views = [reorient_view(channel, reader_grid, grid) for channel in totals[-1]]
            mask, member_scores = segment_jointly(members, views, temp_directory, remaining_case_count)
            mask, scores = reorient_view(mask, grid, scan.grid), scores + member_scores
        if len(groups) > 1:
            weights = [len(members) / len(self.models) for members in groups.values()]
            for index, plane in enumerate(reorient_view(mask, scan.grid, reader_grid)):
                mean = sum(weight * np.asarray(total[:, index]) for weight, total in zip(weights, totals, strict=True))
                plane[:], totals[0][:, index] = assign_labels(torch.as_tensor(mean), first.labels, 0.5), mean

        last = self.stages[-1][-1]
        last.postprocess(reorient_view(mask, scan.grid, self._get_grid(scan, last)), len(self.models) == 1)
        properties = next(iter(groups.values()))[0][1].properties | scan.get_properties(first, reader_grid)
        names = [name for name in first.dataset.labels.structures if any(name in each for each in scores)]
        agreement = {name: fmean(each[name] for each in scores if name in each) for name in names}
        return SegmentationResult(mask, totals[0] if self.settings.save_probabilities else None, properties, agreement)

    def _get_grid(self, scan: Scan, predictor: Predictor) -> Grid:
        return scan.get_network_grid(predictor.model, self.settings)

    def _prepare_input(self, scan: Scan, predictor: Predictor, previous_mask: np.ndarray | None) -> PreparedScan:
        grid, previous = self._get_grid(scan, predictor), None
        if previous_mask is not None and predictor.model.configuration.previous_stage_name:
            previous = reorient_view(previous_mask, scan.grid, grid)
        return predictor.prepare(scan.get_channel_views(grid), scan.get_properties(predictor.model, grid), previous)


def _validate_ensemble(models: Sequence[Model]) -> None:
    if not models:
        raise UserError("model is an empty list, expected one model or several for an ensemble.")

    def describe_interface(model: Model) -> dict[str, Any]:
        labels = sorted((name.casefold(), values) for name, values in model.dataset.labels.structures.items())
        input_format = [model.raster_suffix, model.dataset.lung_mask_channel]
        return model.dataset.get_sources() | {"labels": labels, "input format": input_format}

    for model in models[1:]:
        if changes := Provenance(describe_interface(models[0])).find_changes(describe_interface(model)):
            raise UserError(
                f"{models[0].directory} and {model.directory} differ in their {format_truncated_list(changes)}, so "
                "they cannot form an ensemble. Predict with each model alone, into separate directories."
            )
