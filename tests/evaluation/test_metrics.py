import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial.distance import cdist

from nnunet_ext.evaluation.metrics.lesions import count_lesions
from nnunet_ext.evaluation.metrics.overlap import Counts, compute_dice, compute_overlap_metrics
from nnunet_ext.evaluation.metrics.surfaces import SEARCH_RADIUS, compute_nearest_distances, extract_surface
from nnunet_ext.evaluation.scoring import score_case
from nnunet_ext.formats.labels import Labels
from nnunet_ext.utils.errors import UserError
from tests.evaluation.builders import SHAPE, create_box


@st.composite
def generate_mask_pairs(draw, elements=st.booleans(), dtype=bool):  # noqa: B008
    shape = draw(array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=7))
    spacing = [draw(st.sampled_from([0.4, 0.75, 1.0, 5.0])) for _ in shape]
    return *(draw(arrays(dtype, shape, elements=elements)) for _ in range(2)), spacing


def create_blobs(seed, shape=(24, 40, 36)):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2.5)
    return np.digitize(noise / noise.std(), [0.3, 1.3]).astype(np.uint8)


def test_overlap_metrics_match_reference_values():
    assert compute_overlap_metrics(Counts(tp=6, fp=2, fn=4, tn=88)) == pytest.approx(
        {
            "dice": 12 / 18,
            "iou": 0.5,
            "precision": 0.75,
            "recall": 0.6,
            "kappa": (0.94 - 0.836) / (1 - 0.836),  # by chance: 0.1 * 0.08 + 0.9 * 0.92
            "voe": 0.5,
            "rvd": -0.2,
            "mean_iou": (0.5 + 88 / 94) / 2,
            "pixel_accuracy": 0.94,
            "mean_pixel_accuracy": (0.6 + 88 / 90) / 2,
        }
    )


@pytest.mark.parametrize("as_volume", [False, True])
def test_score_case_uses_2d_outlines_for_one_slice(as_volume):
    reference, prediction, spacing = create_box((1, 1), (5, 5), (8, 8)), create_box((2, 2), (3, 3), (8, 8)), [0.5, 0.5]
    if as_volume:
        reference, prediction, spacing = reference[None], prediction[None], [999, *spacing]
    row = score_case(reference, prediction, spacing, tolerance=0.5)["1"]
    # The inner outline's 8 pixels and 12 of the outer are a pixel from the other; the outer corners a diagonal.
    distances = np.array([0.5] * 20 + [0.5 * math.sqrt(2)] * 4)
    expected = [distances.mean(), math.sqrt((distances**2).mean()), distances[-1], distances[-1], 20 / 24]
    assert [row[key] for key in ("assd", "rmsd", "mssd", "hd95", "surface_dice")] == pytest.approx(expected)


@pytest.mark.parametrize(("axis", "millimeters"), [(0, 6.0), (1, 3.0), (2, 1.5)])
def test_score_case_uses_spacing_of_each_axis(axis, millimeters):
    reference = create_box((2, 2, 2), (4, 4, 4))
    assert score_case(reference, np.roll(reference, 3, axis), (2, 1, 0.5))["1"]["mssd"] == millimeters


def test_score_case_returns_documented_values_for_empty_masks():
    empty, full, spacing = np.zeros(SHAPE, np.uint8), create_box((2, 2, 2), (3, 3, 3)), (2, 1, 0.5)
    overlaps, distances = ("dice", "iou", "precision", "recall", "kappa", "surface_dice"), ("assd", "mssd", "hd95")
    both, missed, invented = (
        score_case(*pair, spacing)["1"] for pair in [(empty, empty), (full, empty), (empty, full)]
    )
    assert all(math.isnan(both[key]) for key in (*overlaps, *distances, "rvd", "voe", "mean_iou"))
    for row in (missed, invented):
        assert [row[key] for key in overlaps + distances] == pytest.approx([0] * 6 + [math.hypot(24, 14, 8)] * 3)
    assert missed["rvd"] == -1
    assert math.isnan(invented["rvd"])
    assert (math.isnan(compute_dice(empty > 0, empty > 0)), compute_dice(full > 0, empty > 0)) == (True, 0)


@given(generate_mask_pairs())
def test_extract_surface_matches_18_neighbor_erosion(pair):
    for mask in (pair[0], ~pair[0]):
        eroded = ndimage.binary_erosion(mask, ndimage.generate_binary_structure(mask.ndim, 2))
        assert np.array_equal(extract_surface(mask), mask & ~eroded)


@pytest.mark.parametrize("density", [0.0005, 0.01, 0.3])
@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((9, 50, 60), (3, 0.7, 0.7)), ((40, 30, 20), (1, 1.3, 0.2)), ((2, 600, 3), (1, 0.1, 1)), ((90, 80), (0.5, 0.6))],
)
def test_nearest_distances_match_brute_force(shape, spacing, density):
    generator = np.random.default_rng(0)
    source, target = generator.random(shape) < 0.03, generator.random(shape) < density
    target.flat[0] = True
    expected = cdist(np.argwhere(source) * spacing, np.argwhere(target) * spacing).min(axis=1)
    assert compute_nearest_distances(source, target, spacing) == pytest.approx(expected)
    assert density > 0.001 or expected.max() > SEARCH_RADIUS * min(spacing)  # the sparse masks do reach the k-d tree


@given(generate_mask_pairs(st.integers(0, 2), np.uint8))
def test_score_case_satisfies_metric_identities(pair):
    reference, prediction, spacing = pair
    row, swapped = score_case(reference, prediction, spacing)["1"], score_case(prediction, reference, spacing)["1"]
    reoriented = score_case(reference.T[::-1], prediction.T[::-1], spacing[::-1])["1"]
    assert reoriented == pytest.approx(row, nan_ok=True)
    assume((reference == 1).any())
    assert row["dice"] == pytest.approx(2 * row["iou"] / (1 + row["iou"]))
    assert row["precision"] == swapped["recall"]
    assert row["assd"] <= row["rmsd"] + 1e-9 <= row["mssd"] + 2e-9
    for key in ("dice", "kappa", "assd", "hd95", "surface_dice"):
        assert row[key] == pytest.approx(swapped[key])
    same = score_case(reference, reference, spacing)["1"]
    assert (same["dice"], same["kappa"], same["mssd"], same["surface_dice"]) == (1, 1, 0, 1)


@pytest.mark.slow
def test_score_case_matches_monai():
    import torch

    from nnunet_ext.architectures.reference_networks import import_monai

    metrics = import_monai().metrics

    spacing = (2.0, 0.7, 0.8)
    # MONAI erodes by 6 neighbors. A box has the same surface either way, and other shapes are given as surfaces.
    shapes = [
        (create_box((1, 2, 3), (7, 9, 8)), create_box((3, 1, 5), (8, 7, 11)), False),
        (create_blobs(0) > 0, create_blobs(1) > 0, True),
    ]
    for reference, prediction, as_surface in shapes:
        row = score_case(reference.astype(np.uint8), prediction.astype(np.uint8), spacing)["1"]
        pair = [torch.from_numpy(mask > 0)[None, None] for mask in (prediction, reference)]
        expected = {"dice": metrics.compute_dice(*pair), "iou": metrics.compute_iou(*pair)}
        if as_surface:
            pair = [torch.from_numpy(extract_surface(mask))[None, None] for mask in (prediction, reference)]
            distances = [metrics.get_surface_distance(a[0, 0], b[0, 0], spacing=spacing) for a, b in (pair, pair[::-1])]
            expected |= {"assd": torch.cat(distances).mean(), "mssd": torch.cat(distances).max()}
        else:
            options = {"include_background": True, "spacing": spacing}
            expected |= {
                "assd": metrics.compute_average_surface_distance(*pair, symmetric=True, **options),
                "mssd": metrics.compute_hausdorff_distance(*pair, **options),
                "hd95": metrics.compute_hausdorff_distance(*pair, percentile=95, **options),
                "surface_dice": metrics.compute_surface_dice(*pair, [2.0], **options),
            }
        assert {key: row[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-5)


def test_count_lesions_matches_reference_values():
    shape = (30, 30, 70)
    small, medium, large = (
        create_box((0, 0, 0), (4, 4, 4), shape),
        create_box((0, 0, 6), (10,) * 3, shape),
        create_box((0, 0, 20), (20,) * 3, shape),
    )
    exactly_half, touching_at_corner = (
        create_box((0, 0, 6), (5, 10, 10), shape),
        create_box((20, 20, 20), (2, 2, 2), shape),
    )
    counts = count_lesions(small + medium + large > 0, small + exactly_half + large + touching_at_corner > 0, (1, 1, 1))
    assert {key.removeprefix("lesions_"): number for key, number in counts.items() if number} == {
        "reference_small": 1,
        "reference_medium": 1,
        "reference_large": 1,
        "found_small": 1,
        "found_large": 1,
        "predicted_small": 2,  # The box that touches the large lesion at a corner is part of it.
        "predicted_large": 1,
        "correct_small": 1,
        "correct_large": 1,
    }


@given(generate_mask_pairs())
def test_count_lesions_matches_brute_force(pair):
    (true, number), (predicted, predicted_number) = (ndimage.label(m, np.ones((3,) * m.ndim)) for m in pair[:2])
    found = sum(
        ((true == a) & (predicted == b)).sum() / ((true == a) | (predicted == b)).sum() > 0.5
        for a in range(1, number + 1)
        for b in range(1, predicted_number + 1)
    )
    counts = count_lesions(*pair)
    totals = [
        sum(n for key, n in counts.items() if item_type in key)
        for item_type in ("reference", "predicted", "found", "correct")
    ]
    assert totals == [number, predicted_number, found, found]


def test_score_case_divides_burden_by_all_foreground():
    reference = create_box((0, 0, 0), (10, 10, 10)) + create_box((0, 0, 0), (1, 10, 10))
    prediction = create_box((0, 0, 0), (8, 10, 10)) + create_box((0, 0, 0), (2, 10, 10))
    row = score_case(reference, prediction, (1, 1, 1))["2"]
    assert (row["burden_reference"], row["burden_predicted"]) == (0.1, 0.25)


@pytest.mark.parametrize("regions", [{"1": (1,), "2": (2,)}, {"whole": (1, 2), "core": (2,)}])
def test_score_case_matches_upstream_with_regions_and_ignore_label(regions):
    from nnunetv2.evaluation.evaluate_predictions import compute_tp_fp_fn_tn, region_or_label_to_mask

    reference, prediction = create_blobs(2), create_blobs(3)
    reference[:5] = 3
    scores = score_case(reference, prediction, (1, 1, 1), Labels(Path(), regions, ignore=3))
    for name, values in regions.items():
        masks = (region_or_label_to_mask(mask, values) for mask in (reference, prediction))
        assert tuple(scores[name][key] for key in Counts._fields) == compute_tp_fp_fn_tn(*masks, reference == 3)


@pytest.mark.parametrize(("shape", "spacing"), [((4, 5), (1, 1)), ((4, 4), (1, 1, 1))])
def test_score_case_rejects_mismatched_shapes(shape, spacing):
    with pytest.raises(UserError, match="expected equal shapes and one spacing for each axis"):
        score_case(np.ones((4, 4), np.uint8), np.ones(shape, np.uint8), spacing)
