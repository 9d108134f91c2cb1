import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.benchmark.ensemble_task import EnsembleMember, EnsembleTask
from nnunet_ext.formats.dataset_json import DatasetJson
from tests.evaluation.builders import create_image, write_masks

LABELS = {"labels": {"background": 0, "a": 1, "b": 2}}
REGIONS = {"labels": {"background": 0, "a": [1, 2], "b": 2}, "regions_class_order": [1, 2]}


def assign_labels(probabilities):
    if len(probabilities) == 3:
        return probabilities.argmax(axis=0).astype(np.uint8)
    return np.where(probabilities[1] > 0.5, 2, probabilities[0] > 0.5).astype(np.uint8)


def write_member(directory, probabilities, is_reoriented):
    """Write a mask and its probabilities as nnU-Net does: those in RAS after a reorienting reader, and never in 2D."""
    write_masks(directory, {"case": assign_labels(probabilities)})
    if is_reoriented:
        probabilities = [sitk.GetArrayFromImage(sitk.DICOMOrient(create_image(p), "RAS")) for p in probabilities]
    np.savez(directory / "case.npz", probabilities=[np.array(channel, ndmin=3) for channel in probabilities])
    return EnsembleMember({"case": directory / "case.nii.gz"}, is_reoriented)


@pytest.mark.parametrize("shape", [(4, 5, 6), (5, 6)])
@pytest.mark.parametrize(("dataset_json", "channel_count"), [(LABELS, 3), (REGIONS, 2)])
def test_ensemble_task_averages_probabilities_in_either_orientation(tmp_path, shape, dataset_json, channel_count):
    first, second = np.random.default_rng(0).random((2, channel_count, *shape), np.float32)
    # The second member's mask is empty, so that only its reader shows the orientation.
    second = 0.5 * second if channel_count == 2 else second + np.float32([1, 0, 0]).reshape(3, *[1] * len(shape))
    if channel_count == 3:
        first, second = first / first.sum(axis=0), second / second.sum(axis=0)
    members = write_member(tmp_path / "a", first, False), write_member(tmp_path / "b", second, len(shape) == 3)
    task = EnsembleTask("mean", tmp_path, tmp_path / "mean", members, DatasetJson(dataset_json), npz=True)
    for probabilities in (first, first[:, ::-1].copy()):
        write_member(tmp_path / "a", probabilities, False)
        assert not task.is_done()
        task.run()
        assert task.is_done()
        actual = sitk.GetArrayFromImage(sitk.ReadImage(task.find_masks()["case"]))
        assert actual.any()
        assert np.array_equal(actual, assign_labels((probabilities + second) / 2))
        assert np.load(tmp_path / "mean" / "case.npz")["probabilities"] == pytest.approx((probabilities + second) / 2)
