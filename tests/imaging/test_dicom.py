import contextlib
import logging
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import encaps, uid

from nnunet_ext.imaging.dicom import only_series, read_series
from nnunet_ext.imaging.dicom.discovery import find_series
from nnunet_ext.imaging.dicom.files import iter_stored_frames
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import (
    SECRET,
    assert_images_equal,
    iter_corrupt_copies,
    make_ct_slices,
    make_dicom_instance,
    make_dicom_item,
    make_enhanced_ct,
    make_hounsfield_array,
    make_image,
    save_dicom,
    translate_slices,
)


def read_with_itk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))


def get_read_error(directory):
    with pytest.raises(UserError) as caught:
        read_image(directory)
    assert SECRET not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("angle", [0, 0.3, 2.5])
def test_read_image_sorts_shuffled_slices(tmp_path, angle):
    save_dicom(make_ct_slices(angle=angle), tmp_path)
    assert_images_equal(read_image(tmp_path), make_image(make_hounsfield_array(), angle))
    assert_images_equal(read_image(tmp_path), read_with_itk(tmp_path))
    assert read_image(tmp_path).GetPixelID() == sitk.sitkInt16


def test_read_image_matches_itk_on_real_series(real_data, tmp_path):
    for directory in (real_data / "lidc" / "dicom").iterdir():
        assert_images_equal(read_image(directory), read_with_itk(directory))
    archive = real_data / "ircadb" / "3Dircadb1.17" / "PATIENT_DICOM.zip"
    shutil.unpack_archive(archive, tmp_path)
    assert_images_equal(read_image(archive), read_with_itk(tmp_path / "PATIENT_DICOM"))


def test_read_image_applies_slope_per_slice(tmp_path):
    slices, expected = make_ct_slices(), make_hounsfield_array().astype(np.float32)
    slices[1].RescaleSlope, slices[2].RescaleIntercept = 0.5, 40000
    expected[1], expected[2] = (expected[1] + 1024) / 2 - 1024, expected[2] + 41024
    assert_images_equal(read_image(save_dicom(slices, tmp_path)), make_image(expected))


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
        uid.JPEGLosslessSV1,
    ],
    ids=lambda syntax: syntax.keyword,
)
@pytest.mark.parametrize("is_signed", [False, True])
def test_read_image_decodes_transfer_syntax_and_detects_truncation(tmp_path, syntax, is_signed):
    array = make_hounsfield_array((3, 32, 36))
    slices = make_ct_slices(array)
    for dataset, plane in zip(slices, array, strict=True):
        if is_signed:
            dataset.set_pixel_data(plane, "MONOCHROME2", 16)
            dataset.RescaleIntercept = 0
        stored = dataset.pixel_array
        if syntax == uid.JPEG2000Lossless:
            dataset.PixelData = encaps.encapsulate([imagecodecs.jpeg2k_encode(stored, codecformat="j2k")])
        elif syntax == uid.JPEGLosslessSV1:
            frame = imagecodecs.jpeg8_encode(stored.view(np.uint16), lossless=True, bitspersample=16)
            dataset.PixelData = encaps.encapsulate([frame])
        elif syntax.is_compressed:
            dataset.compress(syntax)
        dataset.file_meta.TransferSyntaxUID = syntax
    assert_images_equal(read_image(save_dicom(slices, tmp_path)), make_image(array))
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        file.write_bytes(data[:-100])
        assert f"{file.name} is truncated" in get_read_error(tmp_path)
        file.write_bytes(data)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.uint8])
def test_iter_stored_frames_decodes_lossless_jpeg_from_gdcm(tmp_path, dtype):
    image, writer = make_image(make_hounsfield_array((1, 32, 36)).astype(dtype)), sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.SetCompressor("JPEG")
    writer.UseCompressionOn()
    writer.SetFileName(str(tmp_path / "a.dcm"))
    writer.Execute(image)
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    assert dataset.file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    np.testing.assert_array_equal(list(iter_stored_frames(dataset, "a")), sitk.GetArrayViewFromImage(image))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless, uid.JPEGLosslessSV1])
def test_read_image_sign_extends_twelve_bit_values(tmp_path, syntax):
    slices = make_ct_slices(RescaleIntercept=0)
    for dataset, plane in zip(slices, make_hounsfield_array(), strict=True):
        dataset.set_pixel_data(plane, "MONOCHROME2", 12)
        bits = plane.view(np.uint16) & 0xFFF
        dataset.PixelData = {
            uid.ExplicitVRLittleEndian: bits.tobytes(),
            uid.JPEG2000Lossless: encaps.encapsulate(
                [imagecodecs.jpeg2k_encode(bits, bitspersample=12, codecformat="j2k")]
            ),
            uid.JPEGLosslessSV1: encaps.encapsulate([imagecodecs.jpeg8_encode(bits, lossless=True, bitspersample=12)]),
        }[syntax]
        dataset.file_meta.TransferSyntaxUID = syntax
    assert_images_equal(read_image(save_dicom(slices, tmp_path)), make_image(make_hounsfield_array()))


def test_read_image_reports_missing_decoder(tmp_path):
    slices = make_ct_slices()
    for dataset in slices:
        dataset.PixelData = encaps.encapsulate([bytes(8)])
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000MCLossless
    assert "no installed decoder" in get_read_error(save_dicom(slices, tmp_path))


def test_read_image_applies_modality_lut(tmp_path):
    table = make_dicom_item(LUTDescriptor=[2048, 0, 16], ModalityLUTType="US")
    table.add_new("LUTData", "OW", (3 * np.arange(2048, dtype="<u2")).tobytes())
    actual = read_image(save_dicom(make_ct_slices(ModalityLUTSequence=[table]), tmp_path))
    assert_images_equal(actual, make_image(3 * (make_hounsfield_array() + 1024)))


def test_read_image_accepts_files_without_preamble(tmp_path):
    for number, dataset in enumerate(make_ct_slices()):
        del dataset.file_meta
        dataset.SpecificCharacterSet = "ISO_IR 100"
        dataset.save_as(tmp_path / str(number), implicit_vr=True)
    assert_images_equal(read_image(tmp_path), make_image(make_hounsfield_array()))


def test_read_image_reads_multi_frame_file(tmp_path):
    save_dicom([make_enhanced_ct(make_ct_slices(angle=0.3)[::-1])], tmp_path)
    assert_images_equal(read_image(tmp_path / "IM0"), make_image(make_hounsfield_array(), 0.3))


def test_read_image_skips_scouts_reports_copies_and_system_files(tmp_path):
    slices = make_ct_slices()
    study = {"StudyInstanceUID": slices[0].StudyInstanceUID}
    coronal = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "SeriesInstanceUID": slices[0].SeriesInstanceUID}
    screenshot = make_dicom_instance(uid.SecondaryCaptureImageStorage, SeriesInstanceUID="1.2", **study)
    screenshot.set_pixel_data(np.zeros((4, 4), np.uint8), "MONOCHROME2", 8)
    others = [
        *make_ct_slices(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **study),
        *make_ct_slices(make_hounsfield_array((1, 3, 3)), **coronal, **study),
        *make_ct_slices(Modality="RTDOSE", **study),
        make_dicom_instance(uid.BasicTextSRStorage, Modality="SR", SeriesInstanceUID="1.3", **study),
        make_dicom_instance(uid.MediaStorageDirectoryStorage),
        screenshot,
    ]
    save_dicom(slices + others, tmp_path)
    save_dicom(slices[:2], tmp_path / "copy")
    for name in ("._IM0.dcm", ".DS_Store", "Thumbs.db", "README.txt"):
        (tmp_path / name).write_bytes(b"\0\5system file")
    assert_images_equal(read_image(tmp_path), make_image(make_hounsfield_array()))


def update_last_slice(slices, **attributes):
    slices[-1].update(attributes)
    return slices


@pytest.mark.parametrize(
    ("corrupt_series", "expected_error"),
    [
        (
            lambda slices: translate_slices(slices, [(0, 0, z) for z in (0, 0, 0, 10, 10)]),
            "after slice 3 comes a gap of 12 mm",
        ),
        (lambda slices: translate_slices(slices[:3], [(0, 0, z) for z in (0, 0, 40)]), "gap of 42 mm"),
        (lambda slices: slices + make_ct_slices(like=slices[0]), "duplicate slices"),
        (lambda slices: translate_slices(slices, [(0, 90 * n, 0) for n in range(5)]), "not in a stack"),
        (lambda slices: update_last_slice(slices, PixelSpacing=[1, 1]), "differ in size, spacing or angle"),
        (lambda slices: update_last_slice(slices, ImagePositionPatient=None), "lacks a valid position"),
        (lambda slices: update_last_slice(slices, ImageOrientationPatient=[0] * 6), "lacks a valid position"),
        (lambda slices: slices + make_ct_slices(), "contains 2 DICOM series"),
        (lambda slices: [], "contains no readable scan"),
    ],
)
def test_read_image_reports_invalid_series(tmp_path, corrupt_series, expected_error):
    assert expected_error in get_read_error(save_dicom(corrupt_series(make_ct_slices()), tmp_path))


def test_read_image_accepts_rounded_positions(tmp_path):
    save_dicom(translate_slices(make_ct_slices(), [(0, 0, z) for z in (0, 0.05, -0.05, 0.05, 0)]), tmp_path)
    assert_images_equal(read_image(tmp_path), make_image(make_hounsfield_array()))


@pytest.mark.slow
def test_read_image_detects_truncated_last_slice(tmp_path):
    *slices, last = make_ct_slices()
    save_dicom(slices, tmp_path, "0")
    file = save_dicom([last], tmp_path, "1") / "10"
    data = file.read_bytes()
    for length in range(0, len(data), 7):
        file.write_bytes(data[:length])
        assert "10 is truncated" in get_read_error(tmp_path), length


def test_find_series_lists_valid_and_invalid_series(tmp_path):
    save_dicom(make_ct_slices() + make_ct_slices(SeriesNumber=3, PatientID="other"), tmp_path / "a" / "study")
    save_dicom(make_ct_slices()[:2], tmp_path / "b")
    (tmp_path / "b" / "IM0").write_bytes((tmp_path / "b" / "IM0").read_bytes()[:300])
    actual = find_series(tmp_path)
    assert [(series.source.name, series.number, series.problem is None) for series in actual] == [
        ("study", 2, True),
        ("study", 3, True),
        ("IM1", 2, False),
    ]
    assert len({series.key for series in actual}) == 3
    assert actual[0].patient != actual[1].patient
    assert SECRET not in f"{actual} {actual[0]}"


def test_read_series_logs_no_malformed_header_value(tmp_path, caplog, recwarn):
    for file in save_dicom(make_ct_slices(SeriesNumber=1234567), tmp_path).iterdir():
        file.write_bytes(file.read_bytes().replace(b"1234567", SECRET.encode()))
    with caplog.at_level(logging.DEBUG):
        series = only_series(tmp_path)
        assert_images_equal(read_series(series), make_image(make_hounsfield_array()))
    assert SECRET not in f"{series} {caplog.text} {[str(warning.message) for warning in recwarn]}"


@pytest.mark.slow
def test_read_image_reads_or_rejects_fuzzed_slices(tmp_path):
    file = save_dicom(make_ct_slices(make_hounsfield_array((2, 3, 3))), tmp_path) / "IM0"
    assert pydicom.dcmread(file).Rows == 3
    for data in iter_corrupt_copies(file.read_bytes(), 400, within=2000):
        file.write_bytes(data)
        with contextlib.suppress(UserError):
            assert read_image(tmp_path).GetDimension() == 3
