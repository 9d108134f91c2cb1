import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from PIL import Image

from nnunet_ext.datasets.raw_reader import read_raw_case, select_dataset_reader
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.imaging.geometry import create_image_like, reorient_image
from nnunet_ext.preprocessing.fingerprint import extract_fingerprint
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.preprocessing.builders import write_raw

REORIENTING = {"overwrite_image_reader_writer": "SimpleITKIOWithReorient"}


@pytest.fixture(autouse=True)
def small_fingerprint(monkeypatch):
    monkeypatch.setattr("nnunet_ext.preprocessing.fingerprint.SAMPLE_COUNT", 10**5)


def read_all_cases(directory):
    raw = RawDatasetIndex(directory, 1)
    return [
        *raw.map_cases(lambda case: tuple(read_raw_case(raw, case, select_dataset_reader(raw))), "Reading").values()
    ]


def rewrite_image(file, change_image):
    sitk.WriteImage(change_image(sitk.ReadImage(file)), file)


def with_voxel(value):
    def set_voxel(image):
        array = sitk.GetArrayFromImage(image).astype(np.float32)
        array[3, 3, 3] = value
        return create_image_like(array, image)

    return set_voxel


def with_twice_the_spacing(image):
    image.SetSpacing(np.multiply(image.GetSpacing(), 2))
    return image


def shift_by_40_mm(image):
    image.SetOrigin(np.add(image.GetOrigin(), (0, 40, 0)))
    return image


def with_false_header(image):
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    return image


@pytest.mark.upstream
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ending": ".nrrd", "channel_names": {"0": "T1", "1": "T2"}},
        {"ending": ".mha", "orientation": "SRA", **REORIENTING},
        {"shape": (1, 22, 19)},
        {"ending": ".nii"},
        {"orientation": "SRA", "overwrite_image_reader_writer": "NibabelIOWithReorient"},
    ],
)
def test_read_raw_case_matches_upstream_reader(tmp_path, options):
    raw = RawDatasetIndex(write_raw(tmp_path, cases=1, **options))
    case, reader = raw.cases[0], determine_reader_writer_from_dataset_json(raw.dataset_json.content)
    assert select_dataset_reader(raw) == reader.__name__
    data, properties = reader().read_images([str(path) for path in case.images])
    properties["spacing"] = list(properties["spacing"])
    np.testing.assert_equal(read_all_cases(raw.directory)[0], (data, reader().read_seg(str(case.mask))[0], properties))


def test_raw_index_accepts_system_files_odd_names_and_listed_cases(tmp_path):
    directory = write_raw(tmp_path / "my scans, é.1")
    expected = read_all_cases(directory)
    for name in ("._toy_0_0000.nii.gz", ".DS_Store", "Thumbs.db"):
        (directory / "imagesTr" / name).write_bytes(b"clutter")
    rewrite_image(directory / "labelsTr" / "toy_0.nii.gz", lambda mask: sitk.Cast(mask, sitk.sitkFloat32))
    for file in list(directory.glob("*/toy_2*")):
        file.rename(file.with_name(file.name.replace("toy_2", "toy_ü, v1.2").replace(".nii.gz", ".NII.GZ")))
    np.testing.assert_equal(read_all_cases(directory), expected)
    listed = {"x": {"images": ["imagesTr/toy_1_0000.nii.gz"], "label": str(directory / "labelsTr" / "toy_1.nii.gz")}}
    write_json(directory / "dataset.json", read_json(directory / "dataset.json") | {"dataset": listed})
    np.testing.assert_equal(read_all_cases(directory), expected[1:2])


@pytest.mark.parametrize(
    ("options", "file", "change_image", "message"),
    [
        ({}, "labelsTr/toy_1", with_voxel(3), r"contains \[3\]"),
        ({}, "labelsTr/toy_1", with_voxel(0.5), "not integers"),
        ({}, "labelsTr/toy_1", lambda mask: mask[:, :, 1:], "not aligned.*size"),
        (
            {"overwrite_image_reader_writer": "SimpleITKIO"},
            "labelsTr/toy_1",
            lambda mask: reorient_image(mask, "RAS"),
            "which the reader ignores",
        ),
        (REORIENTING, "labelsTr/toy_1", with_false_header, "not aligned.*origin"),
        ({"channel_names": {"0": "a", "1": "b"}}, "imagesTr/toy_1_0001", lambda image: image[::2], "not aligned.*size"),
        ({}, "labelsTr/toy_1", with_false_header, "not aligned"),
        *(
            (reader, "labelsTr/toy_1", change_image, f"not aligned.*{difference}")
            for reader in ({}, REORIENTING, {"overwrite_image_reader_writer": "NibabelIO"})
            for change_image, difference in ((with_twice_the_spacing, "spacing"), (shift_by_40_mm, "origin"))
        ),
    ],
)
def test_read_raw_case_names_invalid_file(tmp_path, options, file, change_image, message):
    directory = write_raw(tmp_path, **options)
    rewrite_image(directory / f"{file}.nii.gz", change_image)
    with pytest.raises(UserError, match=f"^toy_1: .*{message}"):
        read_all_cases(directory)


def test_read_raw_case_aligns_reoriented_mask(tmp_path):
    directory = write_raw(tmp_path, cases=1, **REORIENTING)
    expected = read_all_cases(directory)
    rewrite_image(directory / "labelsTr" / "toy_0.nii.gz", reorient_image)
    np.testing.assert_equal(read_all_cases(directory), expected)


def test_read_raw_case_rejects_unreadable_shear(tmp_path):
    directory = write_raw(tmp_path, cases=1)
    for file in directory.glob("*Tr/*"):
        image = nibabel.load(file)
        sheared = image.affine + np.eye(4, k=1) * [0, 0, 0.5, 0]
        nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj), sheared), file)
    with pytest.raises(UserError, match="not perpendicular"):
        read_all_cases(directory)


def test_read_raw_case_splits_color_channels(tmp_path):
    raster = np.random.default_rng(0).integers(1, 255, (9, 7, 3), np.uint8)
    json_data = {"channel_names": dict(enumerate("RGB")), "labels": {"background": 0, "road": 1}}
    write_json(tmp_path / "dataset.json", json_data | {"file_ending": ".png"})
    for name, array in {"imagesTr/a_0000.png": raster, "labelsTr/a.png": raster[..., 0] // 128}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(array).save(tmp_path / name)
    ((data, seg, _),) = read_all_cases(tmp_path)
    np.testing.assert_equal((data[:, 0], seg[0, 0]), (raster.transpose(2, 0, 1), raster[..., 0] // 128))
    Image.fromarray(raster[..., 0]).save(tmp_path / "imagesTr/a_0000.png")
    with pytest.raises(UserError, match="has 1 channels"):
        read_all_cases(tmp_path)


def test_map_cases_names_every_truncated_file(tmp_path):
    directory = write_raw(tmp_path)
    for case in (0, 2):
        file = directory / "imagesTr" / f"toy_{case}_0000.nii.gz"
        file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"^toy_0: .*truncated.*\ntoy_2: .*truncated.*$"):
        read_all_cases(directory)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"labels": {"0": "background", "1": "a"}}, "names to values"),
        ({"labels": ["background", "a"]}, "wrong type"),
        ({"labels": {"background": 0, "a": 1, "b": 255}}, "without a gap"),
        ({"labels": {"background": 0, "a": 1, "ignore": 5}}, "expected the integer 2"),
        ({"labels": {"background": 0, "a": [1, 2], "b": 2}}, "regions_class_order"),
        ({"channel_names": None}, "channel_names"),
        ({"channel_names": {"1": "PET", "0": "CT"}}, "in the order of their numbers"),
        ({"channel_names": {"0": "CT", "1": "PET"}}, "3 files are missing.*toy_0_0001"),
        ({"file_ending": ".nrrd"}, "has no case"),
        ({"file_ending": ".gz"}, "CASE_0000"),
        ({"overwrite_image_reader_writer": "Mine"}, "no reader Mine"),
        ({"dataset": {"../x": {"images": [], "label": ""}}}, "cannot be a file name"),
    ],
)
def test_raw_index_rejects_invalid_dataset_json(tmp_path, entries, message):
    directory = write_raw(tmp_path)
    write_json(directory / "dataset.json", read_json(directory / "dataset.json") | entries)
    with pytest.raises(UserError, match=message):
        read_all_cases(directory)


def test_fingerprint_skips_empty_masks_unless_all_are(tmp_path):
    raw = RawDatasetIndex(write_raw(tmp_path, cases=2))
    rewrite_image(raw.cases[0].mask, lambda mask: mask * 0)
    data, seg, _ = read_raw_case(raw, raw.cases[1], "SimpleITKIO")
    mean = extract_fingerprint(raw, "SimpleITKIO")["foreground_intensity_properties_per_channel"]["0"]["mean"]
    assert mean == pytest.approx(data[seg > 0].mean(), rel=0.02)
    rewrite_image(raw.cases[1].mask, lambda mask: mask * 0)
    with pytest.raises(UserError, match="Every mask"):
        extract_fingerprint(raw, "SimpleITKIO")


@pytest.mark.parametrize("options", [{}, {"overwrite_image_reader_writer": "NibabelIO"}])
def test_read_raw_case_reads_nan_as_zero(tmp_path, options):
    directory = write_raw(tmp_path, cases=1, **options)
    results = []
    for value in (0, np.nan):
        rewrite_image(directory / "imagesTr" / "toy_0_0000.nii.gz", with_voxel(value))
        results.append(read_all_cases(directory)[0][0])
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results[1]).all()


def test_read_raw_case_splits_4d_file_into_channels(tmp_path):
    directory = write_raw(tmp_path, cases=1, channel_names={"0": "T1", "1": "T2"})
    expected, files = read_all_cases(directory), sorted((directory / "imagesTr").iterdir())
    sitk.WriteImage(sitk.JoinSeries([sitk.ReadImage(file) for file in files]), files[0])
    files[1].unlink()
    np.testing.assert_equal(read_all_cases(directory), expected)


def test_read_raw_case_accepts_rounded_direction_cosines(tmp_path):
    directory = write_raw(tmp_path, cases=1, shape=(4, 320, 320), overwrite_image_reader_writer="SimpleITKIO")
    expected = read_all_cases(directory)
    direction = sitk.VersorTransform((0, 0, 1), 0.0012).GetMatrix()
    rewrite_image(directory / "labelsTr" / "toy_0.nii.gz", lambda mask: mask.SetDirection(direction) or mask)
    np.testing.assert_equal(read_all_cases(directory), expected)


@pytest.mark.upstream
@pytest.mark.parametrize(("shape", "expected"), [((6, 9, 7), "Tiff3DIO"), ((9, 7), "NaturalImage2DIO")])
def test_select_dataset_reader_inspects_tiff_files(tmp_path, shape, expected):
    json_data = {"channel_names": {"0": "stain"}, "labels": {"background": 0, "cell": 1}, "file_ending": ".tif"}
    write_json(tmp_path / "dataset.json", json_data)
    for name in ("imagesTr/a_0000.tif", "labelsTr/a.tif"):
        write_json((tmp_path / name).with_name("a.json"), {"spacing": [2.0, 0.5, 0.5]})
        tifffile.imwrite(tmp_path / name, np.ones(shape, np.uint8))
    raw = RawDatasetIndex(tmp_path)
    upstream_reader = determine_reader_writer_from_dataset_json(json_data, str(raw.cases[0].images[0]))
    assert select_dataset_reader(raw) == upstream_reader.__name__ == expected
    ((image, _, properties),) = read_all_cases(tmp_path)
    assert image.squeeze().shape == shape
    assert (properties["spacing"] == [2.0, 0.5, 0.5]) == (len(shape) == 3)


@pytest.mark.upstream
def test_select_dataset_reader_keeps_reader_of_fingerprint(tmp_path):
    raw = RawDatasetIndex(write_raw(tmp_path, cases=1))
    for reader in ("SimpleITKIO", "SimpleITKIOWithReorient"):
        assert select_dataset_reader(raw, extract_fingerprint(raw, reader)) == reader


def test_fingerprint_excludes_ignore_label(tmp_path):
    raw = RawDatasetIndex(write_raw(tmp_path, cases=1, labels={"background": 0, "a": 1, "ignore": 2}))
    mask = sitk.ReadImage(raw.cases[0].mask)
    rewrite_image(raw.cases[0].images[0], lambda image: sitk.Cast(mask, sitk.sitkInt16) * 100 + 1)
    statistics = extract_fingerprint(raw, "SimpleITKIO")["foreground_intensity_properties_per_channel"]["0"]
    assert (statistics["min"], statistics["max"]) == (101, 101)
