import os

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_ext.cli import main
from nnunet_ext.demo import run
from nnunet_ext.demo.phantoms import generate_phantom
from nnunet_ext.evaluation.metrics.overlap import compute_dice
from nnunet_ext.imaging.geometry import get_orientation
from nnunet_ext.imaging.hounsfield import looks_like_hounsfield
from nnunet_ext.utils.errors import UserError


def test_generate_phantom_returns_ct_with_right_sided_liver_in_varied_orientations():
    orientations = set()
    for seed in run.TRAINING_SEEDS[:6]:
        scan, mask = generate_phantom(seed, coarse=True)
        shapes = sitk.LabelShapeStatisticsImageFilter()
        shapes.Execute(mask)
        assert looks_like_hounsfield(scan)
        assert shapes.GetLabels() == (1, 2)
        assert shapes.GetCentroid(1)[0] < scan.TransformContinuousIndexToPhysicalPoint([19.5, 15.5, 11.5])[0] - 20
        orientations.add(get_orientation(scan))
    assert len(orientations) == 3
    assert not set(run.TRAINING_SEEDS) & set(run.TEST_SEEDS)


def test_phantom_cannot_be_segmented_by_thresholding():
    scan, mask = (sitk.GetArrayFromImage(image) for image in generate_phantom(run.TEST_SEEDS[0]))
    ranges = [(low <= scan) & (scan < high) for low in range(0, 120, 10) for high in range(low + 10, 200, 10)]
    assert max(compute_dice(mask >= 1, candidate) for candidate in ranges) < run.EXPECTED_DICE["liver"]
    assert max(compute_dice(mask == 2, candidate) for candidate in ranges) < run.EXPECTED_DICE["tumour"]


@pytest.mark.slow
def test_run_demo_ignores_user_path_and_directories(tmp_path, nnunet_directories, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(run, "TRAINING_SEEDS", range(5))
    monkeypatch.setattr(run, "TEST_SEEDS", range(1000, 1001))
    result = run.run_demo(tmp_path / "my demo", steps=2)
    assert not any(any(directory.iterdir()) for directory in nnunet_directories.values())
    reference, mask = (
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "my demo" / source / "phantom_1000.nii.gz")) > 0
        for source in ("truth", "masks")
    )
    assert result.dice["liver"] == pytest.approx(2 * np.sum(reference & mask) / (reference.sum() + mask.sum()))
    with Image.open(result.overlay_path) as overlay:
        assert overlay.height < overlay.width / 2  # three views in a row, and a legend


def test_run_command_reports_log_of_failed_command(tmp_path):
    with pytest.raises(UserError, match=r"(?s)nnunet-ext\.log.*nowhere"):
        run._run_command("nnunet-ext convert lits nowhere", tmp_path)


def test_demo_rejects_nonempty_output_directory(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert main(["demo", "-o", str(tmp_path)]) == 1
    assert "overwrites nothing" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("dice", "status"), [(0.8, 0), (0.6, 1)])
def test_demo_reports_synthetic_scores_and_fails_below_expected_dice(tmp_path, monkeypatch, capsys, dice, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nnunet-ext-demo").mkdir()
    monkeypatch.setattr(run, "run_demo", lambda path: run.DemoResult({"liver": 0.95, "tumour": dice}, path / "p"))
    assert main(["demo"]) == status
    output = capsys.readouterr().out
    assert "synthetic" in output
    assert "nnunet-ext-demo-2" in output
