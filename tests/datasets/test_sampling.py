import numpy as np
import pytest
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_ext.datasets.sampling import sample_class_locations
from nnunet_ext.formats.dataset_json import DatasetJson


@pytest.mark.upstream
@pytest.mark.parametrize("ignore", [{}, {"ignore": 4}])
@pytest.mark.parametrize("named", [{"a": 1, "b": "2", "c": [3]}, {"all": [3, 1, 2], "inner": [2, 3], "core": 3}])
@pytest.mark.parametrize("present", [[0], [-1, 0, 1, 3, 4], [0, 1, 1, 1, 2, 3]])
def test_sample_class_locations_matches_upstream(named, ignore, present):
    labels = {"background": 0, **named, **ignore}
    seg = np.random.default_rng(0).choice(np.array(present, np.int8), (1, 20, 40, 50))
    manager = LabelManager(labels, [1, 2, 3])
    classes = manager.foreground_regions if manager.has_regions else manager.foreground_labels
    expected = DefaultPreprocessor._sample_foreground_locations(
        seg, classes + [[-1, *manager.all_labels]] * len(ignore)
    )
    actual = sample_class_locations(seg, DatasetJson({"labels": labels}).labels)
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual, expected)


def test_sample_class_locations_covers_one_percent_of_large_class():
    labels = DatasetJson({"labels": {"background": 0, "a": 1}}).labels
    assert sample_class_locations(np.ones((1, 101, 100, 100), np.int8), labels)[1].shape == (10_100, 4)
