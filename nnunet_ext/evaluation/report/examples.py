"""Renders the same cases under every model, one slice in each tile."""

import io
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from PIL import Image

from nnunet_ext.evaluation.case_evaluation import EvaluationResults
from nnunet_ext.evaluation.mask_io import read_background_scan, read_label_image
from nnunet_ext.evaluation.report_inputs import ReportInputs
from nnunet_ext.imaging.geometry import Grid, reorient_array, reorient_image
from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.imaging.overlay import overlay_png

TILE_PIXELS = 224


class Example(NamedTuple):
    """``tiles`` has a square RGB image for the reference and then for each model. ``dice`` is by model."""

    rank: str
    case: str
    dice: list[float]
    tiles: list[np.ndarray]
    values: set[int]  # the label values that are visible


def select_examples(inputs: ReportInputs, results: EvaluationResults) -> list[Example]:
    """Select the best, median and worst case by the mean Dice of all models, each in its first run."""
    runs = [results.scores[next(iter(model.runs))] for model in inputs.models]
    dice = {
        case: [float(np.mean([row["dice"] for row in run[case].rows.values()])) for run in runs]
        for case in inputs.references
        if any(row["tp"] + row["fn"] for row in runs[0][case].rows.values())
    }
    ranked = sorted(dice, key=lambda case: (np.mean(dice[case]), case))
    ranks = {len(ranked) // 2: "Median", 0: "Worst", len(ranked) - 1: "Best"} if ranked else {}
    return [
        Example(rank, ranked[position], dice[ranked[position]], *_render_tiles(inputs, ranked[position]))
        for position, rank in sorted(ranks.items(), reverse=True)
    ]


def _render_tiles(inputs: ReportInputs, case: str) -> tuple[list[np.ndarray], set[int]]:
    """Render the axial slice with the most voxels of the reference's highest label, cropped around the masks."""
    reference = read_label_image(inputs.references[case], inputs.labels)
    grid = Grid.from_image(reorient_image(reference, "LPI"))

    def to_volume(image: sitk.Image) -> np.ndarray:
        return np.array(reorient_array(sitk.GetArrayViewFromImage(image), Grid.from_image(image), grid, case), ndmin=3)

    target = to_volume(reference)
    ignored = target == (inputs.labels.ignore if inputs.labels else None)
    target[ignored] = 0
    axis = target.shape.index(1) if 1 in target.shape else 0
    index = (target == target.max()).sum(axis=tuple(other for other in range(3) if other != axis)).argmax()
    masks = [target.take(index, axis)]
    for model in inputs.models:
        predicted = model.read_prediction(next(iter(model.runs)), case, inputs.labels, reference)
        masks.append(to_volume(predicted).take(index, axis) * ~ignored.take(index, axis))
    scan = np.zeros_like(masks[0])
    if case in inputs.images:
        scan = to_volume(read_background_scan(inputs.images[case], reference)).take(index, axis)
    spacing = np.delete((1.0, *grid.spacing[::-1])[-3:], axis)
    box = _compute_crop(masks, spacing)

    def to_image(plane: np.ndarray) -> sitk.Image:
        return Grid.from_steps(plane[box].shape[::-1], np.diag(spacing[::-1]), (0, 0)).create_image(plane[box])

    tiles = []
    for prediction in (None, *map(to_image, masks[1:])):
        png = overlay_png(to_image(scan), truth=to_image(masks[0]), prediction=prediction, size=TILE_PIXELS)
        tiles.append(np.asarray(Image.open(io.BytesIO(png)))[:TILE_PIXELS, :TILE_PIXELS])
    return tiles, {int(value) for mask in masks for value in np.unique(mask)} - {0}


def _compute_crop(masks: list[np.ndarray], spacing: np.ndarray) -> tuple[slice, ...]:
    """Return a square around the labels, with a margin, that spans at least a third of the slice."""
    shape = np.array(masks[0].shape)
    box = find_bounding_box(*masks) or tuple(map(slice, [0, 0], shape))
    low, high = np.array([(span.start, span.stop) for span in box]).T
    side = max(1.3 * max((high - low) * spacing), max(shape * spacing) / 3)
    lengths = np.minimum(np.ceil(side / spacing).astype(int), shape)
    starts = np.clip((low + high) // 2 - lengths // 2, 0, shape - lengths)
    return tuple(map(slice, starts, starts + lengths))
