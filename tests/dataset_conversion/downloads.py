"""Small downloads in the published layouts, and the results of converting them."""

import json
import shutil

import numpy as np
import SimpleITK as sitk

from nnunet_ext.cli import main


def make_volume(array, spacing=(0.8, 0.8, 2.5), origin=(-20, 10, 100)):
    result = sitk.GetImageFromArray(array)
    result.SetSpacing(spacing)
    result.SetOrigin(origin)
    return result


def make_abdomen(tumor=2, slices=6):
    """Return an asymmetric scan and its labels. The liver is on the patient's right if the axes are LPS."""
    labels = np.zeros((slices, 10, 12), np.uint8)
    labels[1:5, 2:7, 1:6] = 1
    labels[2, 3, 1 : 1 + tumor] = 2
    scan = np.choose(labels, [-1000, 100, 40]) + np.random.default_rng(0).integers(0, 9, labels.shape)
    return scan.astype(np.int16), labels


def make_chest():
    """Return a scan of 3 mm voxels with two lungs, a hollow table and bowel gas, and the mask of its lungs."""
    z, y, x = np.ogrid[:30, :90, :110]
    lungs = ((z - 20) / 16) ** 2 + ((y - 40) / 22) ** 2 + ((np.abs(x - 55) - 25) / 15) ** 2 < 1
    scan = np.where(lungs, -850, np.where(((y - 40) / 32) ** 2 + ((x - 55) / 50) ** 2 < 1, 40, -1000)).astype(np.int16)
    scan[:, 72:85, 20:90] = 200
    scan[:, 73:84, 21:89] = -950
    scan[:3, 20:24, 53:57] = -950
    return make_volume(scan, (3, 3, 3)), lungs


def save_volume(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path))
    return path


def zip_directory(directory, target=None):
    """Replace a directory by a zip archive that contains it."""
    shutil.make_archive(target or directory, "zip", directory.parent, directory.name)
    shutil.rmtree(directory)


def run_convert(*arguments):
    return main(["convert", *map(str, arguments)])


def convert_dataset(directories, *arguments):
    before = set(directories["nnUNet_raw"].iterdir())
    assert run_convert(*arguments) == 0
    (dataset,) = set(directories["nnUNet_raw"].iterdir()) - before
    return dataset


def get_conversion_error(directories, capsys, *arguments):
    """Return the error message of a conversion, which must fail and write nothing."""
    assert run_convert(*arguments) == 1
    assert not list(directories["nnUNet_raw"].iterdir())
    return capsys.readouterr().err


def read_case(dataset, case, channel=None):
    name = f"labelsTr/{case}" if channel is None else f"imagesTr/{case}_{channel:04d}"
    return sitk.ReadImage(str(dataset / f"{name}.nii.gz"))


def to_array(image):
    return sitk.GetArrayFromImage(image)


def to_lps_array(image):
    return to_array(sitk.DICOMOrient(image, "LPS"))


def read_dataset_json(dataset):
    return json.loads((dataset / "dataset.json").read_text())


def read_cases_json(dataset):
    return json.loads((dataset / "nnunet_ext_cases.json").read_text())


def read_validation_folds(dataset):
    return [split["val"] for split in json.loads((dataset / "splits_final.json").read_text())]
