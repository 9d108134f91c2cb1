"""Preprocessing, prediction and scoring take the same labels: those that nnU-Net takes."""

import numpy as np
import pytest
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_ext.evaluation.scoring import score_case
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import write_json


def get_upstream_values(labels):
    try:
        return LabelManager(labels, [1, 2]).all_labels
    except (ValueError, TypeError, AssertionError):
        return None


@pytest.mark.parametrize("ignore", [{}, {"ignore": 3}, {"ignore": "3"}, {"ignore": 3.0}, {"ignore": [3]}])
@pytest.mark.parametrize("liver", [1, 1.0, "1", " 1", "1.0", [1], [1, 2], [0, 1], ["1", 2.0], None, "liver"])
def test_validate_for_training_matches_upstream_label_manager(liver, ignore):
    labels = {"background": 0, "liver": liver, "tumour": 2, **ignore}
    dataset = DatasetJson({"channel_names": {"0": "CT"}, "labels": labels, "regions_class_order": [1, 2]})
    try:
        dataset.validate_for_training()
        values = dataset.labels.values
    except UserError:
        values = None
    assert values == get_upstream_values(labels)


def test_region_with_background_is_scored_on_annotated_voxels():
    labels = DatasetJson({"labels": {"background": 0, "healthy": [0, 1], "tumour": 2, "ignore": 3}}).labels
    reference, prediction = np.zeros((2, 10, 10), np.uint8)
    reference[4:6, 4:6], reference[3, 4], reference[5, 6] = 2, 1, 3
    prediction[4:6, 5:8] = 2
    scores = score_case(reference, prediction, (1, 1), labels)
    assert [scores["healthy"][count] for count in ("tp", "fp", "fn", "tn")] == [92, 2, 3, 2]


def test_channels_accepts_legacy_modality_key():
    assert DatasetJson({"labels": {}, "modality": {"0": "CT", "1": "PET"}}).channels == ["CT", "PET"]


@pytest.mark.parametrize("entries", [{"patients": ["a"]}, {"same_as": 1}])
def test_patients_reports_a_corrupt_case_list(tmp_path, entries):
    write_json(tmp_path / "dataset.json", {"labels": {}, "nnunet_ext": entries})
    with pytest.raises(UserError, match=r'"nnunet_ext" in .*dataset\.json is corrupt: .*(patients|same_as)'):
        _ = DatasetJson.read(tmp_path / "dataset.json").patients
