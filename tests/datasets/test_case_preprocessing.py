import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.datasets.case_preprocessing import preprocess_case
from nnunet_ext.utils.errors import UserError
from tests.preprocessing.builders import make_small_case, make_small_plans

SCHEMES = ["CTNormalization", "ZScoreNormalization", "NoNormalization", "RescaleTo01Normalization"]


def assert_equal_to_upstream(data, seg, spacing, plans):
    manager, before = PlansManager(plans), data.copy()
    actual = preprocess_case(data, seg, {"spacing": spacing}, plans, plans["configurations"]["only"])
    np.testing.assert_array_equal(data, before)
    labels = {"labels": {"background": 0, "a": 1, "b": 2}}
    expected = DefaultPreprocessor(False).run_case_npy(
        data, seg, {"spacing": spacing}, manager, manager.get_configuration("only"), labels
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5 * max(1, np.abs(expected[0]).max()), strict=True)
    if seg is not None:
        np.testing.assert_array_equal(actual[1], expected[1], strict=True)
        del expected[2]["class_locations" if "class_locations" in expected[2] else "present_labels"]
    assert actual[2] == expected[2]


@pytest.mark.upstream
@given(
    st.sampled_from([(1.0, 1.0, 1.0), (5.0, 0.8, 0.8), (0.7, 0.7, 4.0), (1.6, 0.7, 0.7)]),
    st.sampled_from([(1.0, 1.0, 1.0), (2.0, 0.5, 0.5), (0.6, 1.1), (2.0, 2.0, 2.0)]),
    st.lists(st.sampled_from(SCHEMES), min_size=1, max_size=2),
    st.booleans(),
    st.permutations([0, 1, 2]),
    st.booleans(),
)
def test_preprocess_case_matches_upstream(spacing, target, schemes, use_mask, transpose, is_labeled):
    data, seg = make_small_case(channels=len(schemes))
    assert_equal_to_upstream(
        data, seg if is_labeled else None, spacing, make_small_plans(target, schemes, use_mask, transpose)
    )


def test_preprocess_case_matches_upstream_on_blank_slice_and_high_label():
    data, seg = make_small_case(shape=(1, 22, 19))
    assert_equal_to_upstream(data, seg * 100, (999, 1, 1), make_small_plans((0.7, 0.7)))
    assert_equal_to_upstream(data * 0, seg, (999, 1, 1), make_small_plans((0.7, 0.7)))


def test_preprocess_case_delegates_unknown_resampling():
    plans = make_small_plans((2, 2, 2), resampling_fn_data="resample_torch_fornnunet", resampling_fn_data_kwargs={})
    assert_equal_to_upstream(*make_small_case(), (1, 1, 1), plans)


def test_preprocess_case_rejects_spacing_in_meters():
    plans = make_small_plans((1, 1, 1))
    with pytest.raises(UserError, match="millimeters"):
        preprocess_case(*make_small_case(), {"spacing": [0.001] * 3}, plans, plans["configurations"]["only"])
