"""A small file that declares a huge size allocates no memory, and a failed allocation raises a UserError."""

import gzip
import io
import subprocess
import sys
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import make_ct_slices, make_hounsfield_array, make_image, save_dicom, save_image

MEMORY_LIMITED_SCRIPT = """
import resource, sys, psutil
from pathlib import Path
import nnunet_ext.imaging.dicom
from nnunet_ext.utils.errors import UserError
from nnunet_ext.imaging.reading import read_image

limit = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in Path(sys.argv[1]).iterdir():
    try:
        read_image(path)
    except UserError as error:
        assert not isinstance(error.__cause__, (MemoryError, RuntimeError)), path
        print(error)
"""


def make_deflated_dicom():
    dataset, data = make_ct_slices()[0], io.BytesIO()
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(data, enforce_file_format=True)
    compressor = zlib.compressobj(wbits=-15)
    block = compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    return data.getvalue()[: 144 + int.from_bytes(data.getvalue()[140:144], "little")] + block * 2000


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.slow
def test_read_image_rejects_huge_declared_size_without_allocating(tmp_path):
    expected_errors = {"deflated.dcm": "more than the limit"}
    (tmp_path / "deflated.dcm").write_bytes(make_deflated_dicom())
    for side, expected_error in ((30000, "more than the limit"), (1200, "truncated")):
        header = nibabel.Nifti1Header()
        header.set_data_shape((side,) * 3)
        size = f"{side} {side} {side}"
        files = {
            "nii": header.binaryblock + bytes(99),
            "nii.gz": gzip.compress(header.binaryblock + bytes(99)),
            "mha": f"NDims = 3\nDimSize = {size}\nElementType = MET_FLOAT\nElementDataFile = LOCAL\nxx".encode(),
            "nrrd": f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: {size}\nencoding: gzip\n\n".encode()
            + gzip.compress(b"xx"),
        }
        for extension, data in files.items():
            (tmp_path / f"{side}.{extension}").write_bytes(data)
            expected_errors[f"{side}.{extension}"] = expected_error
    for side, expected_error in ((65535, "more than the limit"), (20000, "larger than the limit"), (8000, "truncated")):
        slices = make_ct_slices()[:2]
        for dataset in slices:
            dataset.Rows = dataset.Columns = side
        expected_errors[save_dicom(slices, tmp_path / f"dicom{side}").name] = expected_error

    result = subprocess.run([sys.executable, "-c", MEMORY_LIMITED_SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name, expected_error in expected_errors.items():
        assert any(name in line and expected_error in line for line in result.stdout.splitlines()), (
            name,
            result.stdout,
        )


@pytest.mark.parametrize("allocate", [lambda: np.ones(2**56), lambda: sitk.Image([2**19] * 3, sitk.sitkUInt8)])
@pytest.mark.parametrize("name", ["series", "scan.nii.gz", "scan.mha"])
def test_read_image_reports_out_of_memory_instead_of_corruption(tmp_path, monkeypatch, name, allocate):
    path = tmp_path / name
    save_image(make_image(make_hounsfield_array()), path) if path.suffix else save_dicom(make_ct_slices(), path)
    monkeypatch.setattr(sitk, "GetImageFromArray", lambda *_, **__: allocate())
    monkeypatch.setattr(sitk.ImageFileReader, "Execute", lambda _: allocate())
    with pytest.raises(UserError, match=f"{name}.* does not fit in the free memory"):
        read_image(path)
