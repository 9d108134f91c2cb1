import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from scipy import ndimage

from nnunet_ext.inference.postprocessing import fill_holes, keep_largest_component
from tests.inference.builders import read_voxels, run_predict

masks = arrays(np.uint8, (3, 7, 8), elements=st.sampled_from([0, 0, 1, 2]), fill=st.nothing())


@given(masks, st.sampled_from([[1], [2], [1, 2]]))
def test_keep_largest_component_matches_upstream(mask, labels):
    expected = remove_all_but_largest_component_from_segmentation(mask, labels)
    keep_largest_component(mask, labels, connectivity=26)
    np.testing.assert_array_equal(mask, expected)


@given(masks)
def test_fill_holes_matches_scipy_and_keeps_labels(mask):
    filled = mask.copy()
    fill_holes(filled)
    np.testing.assert_array_equal(filled > 0, [ndimage.binary_fill_holes(plane) for plane in mask])
    np.testing.assert_array_equal(filled[mask > 0], mask[mask > 0])


@pytest.mark.parametrize(("width", "label"), [(250, 2), (251, 0)])
def test_fill_holes_uses_neighboring_label_up_to_size_limit(width, label):
    mask = np.pad(np.pad(np.zeros((200, width), np.uint8), 1, constant_values=2), 9, constant_values=1)[None]
    fill_holes(mask)
    assert (mask[0, 10:-10, 10:-10] == label).all()


def test_predict_applies_model_steps_before_flags(tmp_path, model, scans):
    (model / "crossval_results_folds_0_1").mkdir()
    steps = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
        "postprocessing_kwargs": [{"labels_or_regions": 2}],
    }
    (model / "crossval_results_folds_0_1" / "postprocessing.json").write_text(json.dumps(steps))
    flags = {"raw": ["--no_postprocessing"], "own": [], "both": ["--largest_component", "--fill_holes"]}
    for name in flags:
        assert run_predict(model, scans, tmp_path / name, *flags[name]) == 0
    raw, own, both = (read_voxels(tmp_path / name / "a.nii.gz") for name in flags)
    assert (raw != own).any()
    np.testing.assert_array_equal(own, remove_all_but_largest_component_from_segmentation(raw, 2))
    components = ndimage.label(own)[0]
    largest = components == np.bincount(components[components > 0]).argmax()
    np.testing.assert_array_equal(both > 0, [ndimage.binary_fill_holes(plane) for plane in largest])
