import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.cli import main
from tests.dataset_conversion.downloads import make_chest, save_volume, to_array, to_lps_array
from tests.imaging.builders import SECRET, make_ct_slices, save_dicom

SCAN, LUNGS = make_chest()


@pytest.fixture
def lungs(tmp_path):
    return lambda *options, output="masks": main(
        ["lungs", "-i", str(tmp_path / "scans"), "-o", str(tmp_path / output), *options]
    )


def test_lungs_reports_invalid_scan_and_continues(tmp_path, lungs, capsys):
    save_volume(SCAN + 1024, tmp_path / "scans" / "a.nrrd")
    save_volume(sitk.DICOMOrient(SCAN, "RAI"), tmp_path / "scans" / "b, é.1_0000.nii.gz")
    save_dicom(make_ct_slices(to_array(SCAN), PixelSpacing=[3, 3]), tmp_path / "scans" / SECRET)
    assert lungs() == 1
    message = capsys.readouterr().err
    assert "a.nrrd is not in Hounsfield units" in message
    from_file, from_dicom = sorted((tmp_path / "masks").iterdir())
    assert from_file.name == "b, é.1.nii.gz"
    assert SECRET not in message + from_dicom.name
    for path in (from_file, from_dicom):
        mask = to_lps_array(sitk.ReadImage(str(path)))
        assert mask[LUNGS].all()
        assert mask.sum() < 2 * LUNGS.sum()


def test_lungs_writes_channels_for_upstream_prediction(tmp_path, lungs):
    save_volume(SCAN, tmp_path / "scans" / "a.mha")
    assert lungs("--channels") == 0
    scan, mask = (to_array(sitk.ReadImage(str(tmp_path / "masks" / f"a_000{n}.nii.gz"))) for n in (0, 1))
    np.testing.assert_array_equal(scan, to_array(SCAN))
    assert mask[LUNGS].all()


def test_lungs_replaces_files_only_with_overwrite(tmp_path, lungs):
    scan, label = (save_volume(SCAN, tmp_path / directory / "a.nii.gz") for directory in ("scans", "masks"))
    assert lungs() == lungs("--overwrite", output="scans") == 1
    assert scan.read_bytes() == label.read_bytes()
    assert lungs("--overwrite") == 0
    assert to_array(sitk.ReadImage(str(label))).max() == 1
