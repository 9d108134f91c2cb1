import h5py
import numpy as np
import pytest
from skimage.draw import polygon2mask

from tests.dataset_conversion.downloads import (
    convert_dataset,
    get_conversion_error,
    read_case,
    read_dataset_json,
    read_validation_folds,
    run_convert,
    to_array,
    zip_directory,
)
from tests.imaging.builders import iter_corrupt_copies


@pytest.fixture
def source(tmp_path):
    (tmp_path / "slices").mkdir()
    return tmp_path / "slices"


def write_slice(source, number, label=1, patient="100", shape=(6, 8), **changes):
    """Write a slice as MATLAB stores it, with the tumor in row 1, column 4."""
    pixels, mask = np.arange(np.prod(shape)).astype(np.int16).reshape(shape), np.zeros(shape, np.uint8)
    mask[1, 4] = 1
    codes = np.array([[ord(letter) for letter in patient]], np.uint16)
    fields = {"image": pixels, "tumorMask": mask, "label": np.array([[float(label)]]), "PID": codes} | changes
    with h5py.File(source / f"{number}.mat", "w", userblock_size=512) as file:
        for name, array in fields.items():
            if array is not None:
                file[f"cjdata/{name}"] = array.T
    return source / f"{number}.mat"


def test_convert_figshare_preserves_orientation_class_and_spacing(source, nnunet_directories):
    write_slice(source, 1, label=3)
    write_slice(source, 955, label=2, patient="200", shape=(256, 256))
    zip_directory(source)
    dataset = convert_dataset(nnunet_directories, "figshare", f"{source}.zip")
    np.testing.assert_array_equal(to_array(read_case(dataset, "figshare_1", 0)), np.arange(48).reshape(6, 8))
    assert np.argwhere(to_array(read_case(dataset, "figshare_1")) == 3).tolist() == [[1, 4]]
    assert read_case(dataset, "figshare_1").GetSpacing() == pytest.approx((0.49, 0.49))
    assert read_case(dataset, "figshare_955", 0).GetSpacing() == pytest.approx((0.98, 0.98))
    assert read_dataset_json(dataset)["overwrite_image_reader_writer"] == "SimpleITKIO"

    merged = convert_dataset(nnunet_directories, "figshare", f"{source}.zip", "--labels", "tumour", "-d", 121)
    assert read_dataset_json(merged)["labels"] == {"background": 0, "tumour": 1}
    assert to_array(read_case(merged, "figshare_1")).max() == 1


def test_convert_figshare_groups_visits_unless_folds_are_published(source, nnunet_directories, capsys):
    for number, patient in enumerate(["MR024780B", "MR024780D", "MR024780", "MR024781", "97374"], 1):
        write_slice(source, number, patient=patient)
    assert "cvind.mat" in get_conversion_error(nnunet_directories, capsys, "figshare", source, "--published-folds")
    with h5py.File(source / "cvind.mat", "w") as file:
        file["cvind"] = [[5.0, 4, 3, 2, 1]]
    dataset = convert_dataset(nnunet_directories, "figshare", source)
    assert ["figshare_1", "figshare_2", "figshare_3"] in read_validation_folds(dataset)
    assert not any("024780" in path.read_text() for path in dataset.glob("*.json"))
    published = convert_dataset(nnunet_directories, "figshare", source, "--published-folds", "-d", 121)
    assert read_validation_folds(published) == [[f"figshare_{number}"] for number in (5, 4, 3, 2, 1)]


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"tumorMask": None}, "is truncated, or is not"),
        ({"tumorMask": np.zeros((3, 3))}, "a mask of its size"),
        ({"image": np.full((6, 8), np.nan)}, "one slice of numbers"),
        ({"image": np.array([b"text"])}, "is truncated, or is not"),
        ({"label": 4}, "tumor type"),
    ],
)
def test_convert_figshare_rejects_invalid_slices(source, nnunet_directories, capsys, changes, expected_error):
    write_slice(source, 7, **changes)
    message = get_conversion_error(nnunet_directories, capsys, "figshare", source)
    assert "7.mat" in message
    assert expected_error in message


def test_convert_figshare_rejects_huge_array_from_header(source, nnunet_directories, capsys):
    with h5py.File(write_slice(source, 1, image=None), "a") as file:
        file.create_dataset("cjdata/image", (10**6, 10**6), np.int16, chunks=(8, 8))
    assert "more than the limit" in get_conversion_error(nnunet_directories, capsys, "figshare", source)


def test_convert_figshare_converts_or_rejects_corrupt_files(source, nnunet_directories):
    file = write_slice(source, 1)
    data = file.read_bytes()
    statuses = set()
    for number, copy in enumerate([data[:-50], *iter_corrupt_copies(data, 60, len(data))], 1):
        file.write_bytes(copy)
        statuses.add(run_convert("figshare", source, "-d", number))
    assert statuses == {0, 1}


def test_convert_figshare_explains_jpeg_copy(source, nnunet_directories, capsys):
    (source / "Tr-gl_0010.jpg").touch()
    assert "has no tumor masks" in get_conversion_error(nnunet_directories, capsys, "figshare", source)


def test_convert_figshare_masks_match_real_published_borders(nnunet_directories, real_data):
    files = sorted((real_data / "figshare").glob("[0-9]*.mat"))[::9]
    dataset = convert_dataset(nnunet_directories, "figshare", *files)
    for path in files:
        with h5py.File(path) as file:
            border, label = file["cjdata/tumorBorder"][()].reshape(-1, 2) - 1, file["cjdata/label"][0, 0]
        expected, actual = (
            polygon2mask((512, 512), border[:, ::-1]),
            to_array(read_case(dataset, f"figshare_{path.stem}")) == label,
        )
        assert (expected & actual).sum() / (expected | actual).sum() > 0.9
