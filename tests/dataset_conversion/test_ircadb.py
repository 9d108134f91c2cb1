import shutil

import numpy as np
import pytest

from tests.dataset_conversion.downloads import (
    convert_dataset,
    get_conversion_error,
    make_abdomen,
    read_case,
    read_cases_json,
    to_array,
    zip_directory,
)
from tests.imaging.builders import SECRET, make_ct_slices

SCAN, LABELS = make_abdomen(slices=12)


def write_patient(source, patient, tumors=("livertumor01",)):
    directory = source / f"3Dircadb1.{patient}"
    others = dict.fromkeys(("tumor", "leftsurretumor", "liverkyst", "metastasectomie"), LABELS == 0)
    masks = {"liver": LABELS == 1 if tumors else LABELS > 0, **dict.fromkeys(tumors, LABELS == 2), **others}
    stacks = {f"MASKS_DICOM/{name}": mask * (255 if name == "liver" else 1) for name, mask in masks.items()}
    for name, array in {"PATIENT_DICOM": SCAN, **stacks}.items():
        (directory / name).mkdir(parents=True)
        for index, dicom_slice in enumerate(make_ct_slices(array if array is SCAN else array - 1024)):
            dicom_slice.save_as(directory / name / f"image_{index}", enforce_file_format=True)
    return directory


@pytest.mark.parametrize("zip_layout", ["none", "inner", "repeated", "patient", "all"])
def test_convert_ircadb_reads_zipped_and_extracted_layouts(tmp_path, nnunet_directories, zip_layout):
    source = tmp_path / "download" / "3Dircadb1"
    directory = write_patient(source, 2)
    for name in ("PATIENT_DICOM", "MASKS_DICOM") if zip_layout != "none" else ():
        zip_directory(directory / name)
    if zip_layout == "repeated":
        shutil.unpack_archive(directory / "PATIENT_DICOM.zip", directory / "PATIENT_DICOM")
    if zip_layout in ("patient", "all"):
        zip_directory(directory)
    if zip_layout == "all":
        zip_directory(source)
    dataset = convert_dataset(nnunet_directories, "ircadb", source.parent)
    np.testing.assert_array_equal(to_array(read_case(dataset, "ircadb_2", 0)), SCAN)
    np.testing.assert_array_equal(to_array(read_case(dataset, "ircadb_2")), LABELS)
    assert read_cases_json(dataset)["same_as"] == {"ircadb_2": "ircadb_2"}
    assert not any(SECRET in path.read_text() for path in dataset.glob("*.json"))


def test_convert_ircadb_accepts_tumor_free_patient_in_current_directory(
    tmp_path, nnunet_directories, monkeypatch, capsys
):
    monkeypatch.chdir(write_patient(tmp_path, 5, tumors=()))
    np.testing.assert_array_equal(
        to_array(read_case(convert_dataset(nnunet_directories, "ircadb", "."), "ircadb_5")), LABELS > 0
    )
    assert "Missing patients: 1-4, 6-20" in capsys.readouterr().err


@pytest.mark.parametrize(
    "missing",
    [
        "PATIENT_DICOM",
        "PATIENT_DICOM/image_11",
        "MASKS_DICOM/liver",
        "MASKS_DICOM/livertumor",
        "MASKS_DICOM/liver/image_0",
    ],
)
def test_convert_ircadb_reports_missing_files(tmp_path, nnunet_directories, capsys, missing):
    directory = write_patient(tmp_path, 2, tumors=("livertumor",))
    (directory / missing).rename(tmp_path / "elsewhere")
    message = get_conversion_error(nnunet_directories, capsys, "ircadb", directory)
    assert "3Dircadb1.2 lacks" in message
    assert missing.removeprefix("MASKS_DICOM/") in message


@pytest.mark.parametrize("length", [0, 300, -20])
@pytest.mark.parametrize("name", ["PATIENT_DICOM/image_11", "MASKS_DICOM/liver/image_3"])
def test_convert_ircadb_reports_truncated_slice(tmp_path, nnunet_directories, capsys, name, length):
    directory = write_patient(tmp_path, 2)
    (directory / name).write_bytes((directory / name).read_bytes()[:length])
    assert str(directory / name) in get_conversion_error(nnunet_directories, capsys, "ircadb", directory)
