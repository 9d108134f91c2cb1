import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.evaluation.metrics.froc import Findings, compute_froc, find_marks
from nnunet_ext.utils.errors import UserError
from tests.evaluation.builders import create_box, create_image, run_evaluate, write_masks


def test_compute_froc_matches_reference_values():
    nodules = {"a": np.array([[0, 0, 0, 10], [50, 0, 0, 10]]), "b": np.array([[0, 0, 0, 4], [90, 0, 0, 4]])}
    marks = {
        # a hit, a second mark on it, one on an excluded finding, a false one, and a hit with a low score
        "a": np.array([[4, 0, 0, 0.9], [0, 1, 0, 0.8], [0, 30, 0, 0.95], [0, 70, 0, 0.7], [50, 0, 0, 0.3]]),
        # exactly on the radius, which misses; a hit
        "b": np.array([[2, 0, 0, 0.5], [90, 0, 0, 0.6]]),
        **{f"clear {n}": np.empty((0, 4)) for n in range(6)},
    }
    curve = compute_froc(marks, Findings(nodules, {"a": np.array([[0, 30, 0, 10]])}))
    assert curve == [0.5, 0.75, 0.75, 0.75, 0.75, 0.75, 0.75]


def test_compute_froc_keeps_best_100_marks():
    findings = Findings({"a": np.array([[0, 0, 0, 4]])}, {})
    for false_marks, sensitivity in ((99, 1), (100, 0)):
        marks = {"a": np.array([[0, 0, 0, 0.1]] + [[50, 0, 0, 0.9]] * false_marks)}
        assert compute_froc(marks | {str(n): np.empty((0, 4)) for n in range(20)}, findings)[-1] == sensitivity


@pytest.mark.parametrize("saved_as", ["LPS", "RAS"])
def test_find_marks_uses_world_coordinates_and_either_axis_order(tmp_path, saved_as):
    first, second = create_box((1, 1, 1), (3, 3, 3)), create_box((6, 2, 9), (1, 1, 1))
    prediction = create_image(first + second)
    foreground = sitk.GetArrayFromImage(sitk.DICOMOrient(create_image(0.6 * first + 0.9 * second), saved_as))
    np.savez_compressed(tmp_path / "a.npz", probabilities=np.stack([1 - foreground, foreground]).astype(np.float32))
    centers = [prediction.TransformIndexToPhysicalPoint(index) for index in ((2, 2, 2), (9, 2, 6))]
    assert find_marks(prediction, tmp_path / "a.npz") == pytest.approx(np.column_stack([centers, [0.6, 0.9]]))
    assert find_marks(prediction, None)[:, 3].tolist() == [27, 1]


def test_find_marks_rejects_corrupt_probabilities(tmp_path):
    (tmp_path / "a.npz").write_bytes(b"PK truncated")
    with pytest.raises(UserError, match=r"a\.npz"):
        find_marks(create_image(create_box((1, 1, 1), (3, 3, 3))), tmp_path / "a.npz")


def test_evaluate_reports_cpm_for_a_flipped_prediction(tmp_path):
    nodule = create_box((1, 1, 1), (3, 3, 3))
    reference = write_masks(tmp_path / "truth", {"a": nodule, "b": nodule})
    found = write_masks(tmp_path / "model", {"a": sitk.DICOMOrient(create_image(nodule), "RAI"), "b": 0 * nodule})
    table = "seriesuid,coordX,coordY,coordZ,diameter_mm\na,4,-5,15,3\nb,4,-5,15,3\nelsewhere,0,0,0,5\n"
    (tmp_path / "annotations.csv").write_text(table)
    summary, _ = run_evaluate(tmp_path / "out", reference, found, "--annotations", tmp_path / "annotations.csv")
    assert summary["models"]["model"]["froc"]["cpm"] == 0.5
    assert any("by volume" in note for note in summary["notes"])
    assert 'id="plot-froc"' in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
