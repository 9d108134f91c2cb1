import json

import msgspec
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from nnunet_ext.imaging.lesions import (
    LabelProfile,
    LabelProfiles,
    compute_mask_statistics,
    get_organ_values,
    label_components,
    pool_mask_statistics,
    resolve_organs,
)
from nnunet_ext.utils.errors import UserError

UNNAMED = {"a1": (1,), "a2": (2,), "a3": (3,), "a4": (4,)}
SHAPES = array_shapes(min_dims=2, max_dims=3, max_side=6)


def create_mask(side):
    """An organ (1) around a lesion (2), a second organ (3), and a lesion outside both (4). Lesions grow with side."""
    mask = np.zeros((12, 12, 30), np.uint8)
    mask[1:11, 1:11, 1:11] = 1
    mask[2 : 2 + side, 2 : 2 + side, 2 : 2 + side] = 2
    mask[1:6, 1:6, 13:18] = 3
    mask[:side, :side, 20 : 20 + side] = 4
    return mask


def compute_profiles(structures, sides):
    return pool_mask_statistics(compute_mask_statistics(create_mask(side), structures) for side in sides)


@given(arrays(bool, SHAPES))
@example(np.array([[1, 0, 0, 1]], bool))
@example(np.array([1, 0, 1, 0, 1], bool).reshape(1, 5, 1))
def test_label_components_matches_scipy_with_full_connectivity(mask):
    expected, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    actual = label_components(mask)
    assert actual.max() == count
    assert np.array_equal(actual > 0, mask)
    assert len(set(zip(actual[mask], expected[mask], strict=True))) == count


@given(arrays(np.int8, SHAPES, elements=st.integers(-1, 4)))
def test_mask_statistics_count_voxels_in_any_axis_order(mask):
    statistics = compute_mask_statistics(mask, UNNAMED, 0.5)
    expected = {name: 0.5 * np.count_nonzero(mask == value) for name, (value,) in UNNAMED.items() if value in mask}
    assert {name: size for name, (size, _) in statistics.items()} == expected
    assert compute_mask_statistics(mask.T[::-1].astype(np.float32), UNNAMED, 0.5) == statistics


def test_mask_statistics_exclude_the_ignore_label():
    mask = np.full((9, 9, 9), 3, np.uint8)
    mask[4, 1:8, 1:8], mask[4, 2:7, 2:7] = 0, 1
    mask[4, 4, 4] = 2
    structures = {"a1": (1,), "a2": (2,)}
    assert compute_mask_statistics(mask, structures, ignore=3) == {"a1": (None, None), "a2": (None, "a1")}


def test_resolve_organs_uses_statistics_for_uninformative_names():
    profiles = compute_profiles(UNNAMED, [0, 1, 2, 3, 4, 5])
    assert profiles["a2"] == LabelProfile(5 / 6, pytest.approx((64 + 0.6 * 61) / (1 + 0.4 * 7)), "a1")
    stored = json.loads(msgspec.json.encode(profiles))
    organs = resolve_organs(UNNAMED, msgspec.convert(stored, LabelProfiles))
    assert organs == {"a1": ["a2"], "a3": []}
    assert get_organ_values(UNNAMED, organs, "a1") == (1, 2)


def test_resolve_organs_prefers_training_masks():
    observed = compute_profiles(UNNAMED, [3] * 5)
    assert list(resolve_organs(UNNAMED, observed=observed)) == list(UNNAMED)
    assert list(resolve_organs(UNNAMED, compute_profiles(UNNAMED, range(1, 6)), observed)) == ["a1", "a3"]


@pytest.mark.parametrize(
    ("name", "is_organ"),
    [
        *((name, True) for name in ("Liver", "kidney_left", "LeftLung", "lung_upper_lobe_right", "vertebrae_L1")),
        *((name, False) for name in ("liver_tumour", "Glioma", "kidney stone", "GTVp", "label 1", "brain_mets")),
    ],
)
def test_resolve_organs_uses_unambiguous_names_for_one_mask(name, is_organ):
    assert (name in resolve_organs({name: (3,)}, observed=compute_profiles({name: (3,)}, [1]))) == is_organ


def test_resolve_organs_finds_lesions_inside_regions():
    assert resolve_organs({"liver": (1, 2), "tumor": (2,), "nodule": (3,)}) == {"liver": ["tumor"]}


@pytest.mark.parametrize(
    ("organs", "expected"),
    [([], {}), (["A1"], {"a1": ["a2"]}), (["1:"], {"a1": []}), (["a3:a2, a4"], {"a3": ["a2", "a4"]})],
)
def test_resolve_organs_honors_override(organs, expected):
    assert resolve_organs(UNNAMED, compute_profiles(UNNAMED, range(1, 6)), organs=organs) == expected


@pytest.mark.parametrize(("organs", "message"), [(["a1:x"], "names 'x', expected"), (["a1:a2", "a2"], "and as a")])
def test_resolve_organs_rejects_invalid_override(organs, message):
    with pytest.raises(UserError, match=message):
        resolve_organs(UNNAMED, organs=organs)
