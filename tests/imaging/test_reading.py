import contextlib
import gzip
import sys
import unicodedata
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.reading import (
    count_channels,
    get_image_stem,
    read_channels,
    read_entry,
    read_image,
    read_mask,
    read_stored,
    split_channels,
    write_image,
)
from nnunet_ext.imaging.slice_stack import restore_shear
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import (
    ORIENTATIONS,
    assert_images_equal,
    assert_matches_sphere,
    iter_corrupt_copies,
    make_hounsfield_array,
    make_image,
    sample_sphere,
    save_image,
)

FORMATS = [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".nhdr"]


def assert_matches_upstream(path):
    array, properties = SimpleITKIO().read_images([str(path)])
    image = read_image(path)
    actual = sitk.GetArrayFromImage(image)
    assert image.GetPixelID() == sitk.ReadImage(str(path)).GetPixelID()
    np.testing.assert_array_equal(actual.astype(np.float32).reshape(array.shape), array)
    geometry = {"spacing": image.GetSpacing(), "origin": image.GetOrigin(), "direction": image.GetDirection()}
    assert geometry == properties["sitk_stuff"]


def write_raw_nifti(path, array, **fields):
    """Write a file with exactly these header fields."""
    header = nibabel.Nifti1Header(endianness=">" if array.dtype.byteorder == ">" else "<")
    header.set_data_shape(array.T.shape)
    header.set_data_dtype(array.dtype)
    for key, value in {"vox_offset": 352, **fields}.items():
        header[key] = value
    path.write_bytes(header.binaryblock.ljust(int(header["vox_offset"]), b"\0") + array.tobytes())
    return path


def make_sform(shear):
    return {"sform_code": 1, "srow_x": [1, 0, 0, 5], "srow_y": [0, 1, shear, 6], "srow_z": [0, 0, 1, 7]}


@pytest.mark.upstream
@pytest.mark.parametrize("extension", FORMATS[:4])
def test_read_image_matches_upstream_in_every_orientation(tmp_path, extension):
    image = make_image(make_hounsfield_array(), angle=0.2)
    for orientation in ORIENTATIONS:
        assert_matches_upstream(save_image(sitk.DICOMOrient(image, orientation), tmp_path / f"a{extension}"))


@pytest.mark.parametrize("extension", FORMATS)
def test_read_image_matches_upstream_for_every_dtype_in_2d_and_3d(tmp_path, extension):
    for dtype in ("u1", "i1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"):
        for shape in ((5, 7, 9), (1, 7, 9), (7, 9)):
            assert_matches_upstream(save_image(make_hounsfield_array(shape).astype(dtype), tmp_path / f"a{extension}"))


@pytest.mark.parametrize("dtype", ["u1", "i2", ">i2", "u2", "i4", "f4", ">f4", "f8"])
def test_read_image_matches_upstream_on_slope_and_intercept(tmp_path, dtype):
    for slope, intercept in [(1, -1024), (0.37, 11.3), (-2, 0), (0, 0), (0, 5), (np.nan, np.nan), (2, np.nan)]:
        assert_matches_upstream(
            write_raw_nifti(
                tmp_path / "a.nii", make_hounsfield_array().astype(dtype), scl_slope=slope, scl_inter=intercept
            )
        )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"pixdim": [1, -2, 3, 4, 1, 1, 1, 1]},
        {"pixdim": [-1, 2, 3, -4, 1, 1, 1, 1], "qform_code": 1, "quatern_b": 0.1},
        {"pixdim": [1, 2, 3, 0, 1, 1, 1, 1]},
        {"xyzt_units": 1, **make_sform(0)},
        {"qform_code": 1, "qoffset_x": 40, **make_sform(0)},
        {"qform_code": 1, "qoffset_x": 40, **make_sform(0), "sform_code": 2},
        {"qform_code": 1, **make_sform(0.01)},
        {"vox_offset": 1024},
    ],
)
def test_read_image_matches_upstream_on_unusual_headers(tmp_path, fields):
    assert_matches_upstream(write_raw_nifti(tmp_path / "a.nii", make_hounsfield_array(), **fields))


def test_read_image_matches_upstream_on_real_files(real_data):
    for directory in ("imagesTr", "labelsTr"):
        for path in sorted((real_data / "Dataset004_Hippocampus" / directory).iterdir())[:10]:
            assert_matches_upstream(path)


def test_read_image_orthogonalizes_slight_shear(tmp_path):
    image = read_image(write_raw_nifti(tmp_path / "a.nii", make_hounsfield_array(), **make_sform(0.004)))
    np.testing.assert_array_equal(sitk.GetArrayViewFromImage(image), make_hounsfield_array())
    np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((8, 6, 4)), (-13, -12.016, 11), atol=0.02)
    write_image(image, tmp_path / "b.nii.gz")
    assert_images_equal(sitk.ReadImage(str(tmp_path / "b.nii.gz")), image)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
@pytest.mark.parametrize("variant", ["sform", "both transforms", "nrrd"])
def test_read_entry_resamples_sheared_file_to_perpendicular_axes(tmp_path, axes, variant):
    affine = np.array([[-1, 0.1, 0.2, 40], [0, 1, 0.6, -10], [0, 0, 2, -1], [0, 0, 0, 1]])[:, [*axes, 3]]
    size = np.array([48, 40, 20])[list(axes)]
    array = sample_sphere(np.moveaxis(np.indices(size), 0, -1) @ affine[:3, :3].T + affine[:3, 3]).astype(np.int16)
    if variant == "nrrd":
        path = save_image(Grid(tuple(size), affine).create_image(array.T), tmp_path / "a.nrrd")
    else:
        stored = nibabel.Nifti1Image(array, np.diag([-1, -1, 1, 1]) @ affine)
        stored.set_qform(stored.affine, code=int(variant != "sform"))
        nibabel.save(stored, path := tmp_path / "a.nii")
    image = read_entry(FileEntry(path))
    actual, grid = sitk.GetArrayFromImage(image), Grid.from_image(image)
    assert (grid.shear < 1e-6, set(np.unique(actual))) == (True, set(np.unique(array)))
    assert_matches_sphere(actual > 50, grid.affine)
    np.testing.assert_array_equal(restore_shear(actual, Grid.from_image(read_stored(FileEntry(path)))), array.T)
    if variant == "sform":
        assert_images_equal(read_image(path), image)
    else:
        assert_matches_upstream(path)


def test_read_image_reads_nifti2(tmp_path):
    nibabel.save(nibabel.Nifti2Image(make_hounsfield_array().T, np.diag([-2.0, -3, 4, 1])), tmp_path / "a.nii.gz")
    expected = sitk.GetImageFromArray(make_hounsfield_array())
    expected.SetSpacing((2, 3, 4))
    assert_images_equal(read_image(tmp_path / "a.nii.gz"), expected)


@pytest.mark.parametrize("extension", FORMATS[:4])
def test_read_image_drops_trailing_axis_and_rejects_several_channels(tmp_path, extension):
    image = make_image(make_hounsfield_array(), angle=0.2)
    assert_images_equal(read_image(save_image(sitk.JoinSeries([image]), tmp_path / f"a{extension}")), image)
    for multichannel in (sitk.JoinSeries([image, image]), sitk.Compose([image, image])):
        with pytest.raises(UserError, match="has 2 channels"):
            read_image(save_image(multichannel, tmp_path / f"b{extension}"))


@pytest.mark.parametrize("extension", [".NII", ".NII.GZ", ".Nii.gz", ".NRRD", ".MHA", ".MHD"])
def test_read_image_accepts_unusual_file_names(tmp_path, extension):
    name = unicodedata.normalize("NFD", f"Müller, 肝 100%s v1.2{extension}")
    path = save_image(make_hounsfield_array(), tmp_path / "ü d" / f"a{extension.lower()}").rename(
        tmp_path / "ü d" / name
    )
    assert get_image_stem(name) == name.removesuffix(extension)
    assert_images_equal(read_image(path), make_image(make_hounsfield_array()))
    if extension != ".MHD":
        write_image(read_image(path), tmp_path / name)
        assert_images_equal(read_image(tmp_path / name), make_image(make_hounsfield_array()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not Unicode")
def test_read_image_rejects_path_that_would_abort_itk(tmp_path):
    path = (
        save_image(make_hounsfield_array(), tmp_path / "a" / "a.mha").parent.rename(tmp_path / "M\udcfcller") / "a.mha"
    )
    with pytest.raises(UserError, match="not valid UTF-8"):
        read_image(path)
    with pytest.raises(UserError, match="not valid UTF-8"):
        write_image(make_image(make_hounsfield_array()), path)


def test_get_image_stem_rejects_hidden_and_unrelated_files():
    assert [get_image_stem(name) for name in ("._a.nii.gz", ".DS_Store", "Thumbs.db", "a.raw", ".nii")] == [None] * 5


def test_read_image_ignores_uncompressed_sibling(tmp_path):
    save_image(make_hounsfield_array(seed=1), tmp_path / "a.nii")
    assert_images_equal(
        read_image(save_image(make_hounsfield_array(), tmp_path / "a.nii.gz")), make_image(make_hounsfield_array())
    )


def test_read_image_reads_multi_member_gzip(tmp_path):
    data = save_image(make_hounsfield_array(), tmp_path / "a.nii").read_bytes()
    (tmp_path / "b.nii.gz").write_bytes(gzip.compress(data[:500]) + gzip.compress(data[500:]))
    assert_images_equal(read_image(tmp_path / "b.nii.gz"), make_image(make_hounsfield_array()))


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_read_image_replaces_nonfinite_values_with_zero(tmp_path, extension, value):
    array = make_hounsfield_array().astype(np.float32)
    array[2, 3, 4] = value
    actual = read_image(save_image(array, tmp_path / f"a{extension}"))
    array[2, 3, 4] = 0
    assert_images_equal(actual, make_image(array))


@pytest.mark.upstream
@pytest.mark.parametrize("scaling", [{}, {"scl_slope": 2, "scl_inter": -1024}])
def test_read_image_matches_upstream_on_nonfinite_nifti(tmp_path, scaling):
    array = make_hounsfield_array().astype(np.float32)
    array[0, 0, :3] = np.nan, np.inf, -np.inf
    assert_matches_upstream(write_raw_nifti(tmp_path / "a.nii", array, **scaling))


def test_split_channels_does_not_modify_its_input():
    image = make_image(np.full((2, 3, 4), np.nan))
    assert not sitk.GetArrayFromImage(split_channels(image, "x")[0]).any()
    assert np.isnan(sitk.GetArrayViewFromImage(image)).all()


@pytest.mark.parametrize("extension", FORMATS[:4])
@pytest.mark.parametrize(
    ("combine", "shape"), [(sitk.JoinSeries, (5, 7, 9)), (sitk.Compose, (5, 7, 9)), (sitk.Compose, (7, 9))]
)
def test_read_channels_splits_4d_and_vector_files(tmp_path, extension, combine, shape):
    angle = 0.2 if len(shape) == 3 else 0
    expected = [make_image(make_hounsfield_array(shape, seed), angle) for seed in range(3)]
    path = save_image(combine(expected), tmp_path / f"a{extension}")
    assert count_channels(FileEntry(path)) == 3
    for actual, channel in zip(read_channels(path), expected, strict=True):
        assert_images_equal(actual, channel)


@pytest.mark.upstream
def test_read_channels_matches_upstream_on_4d_nifti(tmp_path):
    path = write_raw_nifti(tmp_path / "a.nii", make_hounsfield_array((2, 5, 7, 9)), pixdim=[1, 2, 3, 4, 9, 1, 1, 1])
    expected, properties = SimpleITKIO().read_images([str(path)])
    channels = read_channels(path)
    np.testing.assert_array_equal([sitk.GetArrayFromImage(channel) for channel in channels], expected)
    assert list(channels[1].GetSpacing()[::-1]) == properties["spacing"]


def test_read_channels_splits_rgb_nifti(tmp_path):
    array = make_hounsfield_array((5, 7, 9, 3)).astype(np.uint8)
    path = write_raw_nifti(tmp_path / "a.nii", array.view([(name, "u1") for name in "RGB"])[..., 0])
    np.testing.assert_array_equal(np.stack([sitk.GetArrayFromImage(part) for part in read_channels(path)], -1), array)


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_read_image_never_returns_wrong_voxels_from_corrupt_file(tmp_path, extension, is_compressed):
    image, path = make_image(make_hounsfield_array((20, 30, 40))), tmp_path / f"a{extension}"
    sitk.WriteImage(image, str(path), is_compressed)
    data_file = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    data = data_file.read_bytes()
    corrupt_copies = [data[:length] for length in (0, 10, 200, 400, len(data) // 2, len(data) - 20)]
    if len(data) < 48000:  # compressed, so there is a checksum
        corrupt_copies += [
            data[:offset] + bytes(100) + data[offset + 100 :] for offset in (5000, 20000, len(data) - 300)
        ]
    for data in corrupt_copies:
        data_file.write_bytes(data)
        with pytest.raises(UserError, match=r"truncated|complete NIfTI header"):
            read_image(path)


@pytest.mark.parametrize("extension", [".mhd", ".nhdr"])
def test_read_image_reports_missing_data_file(tmp_path, extension):
    save_image(make_hounsfield_array(), tmp_path / f"a{extension}")
    (tmp_path / "a.raw").unlink()
    with pytest.raises(UserError, match="data file"):
        read_image(tmp_path / f"a{extension}")


@pytest.mark.parametrize("extension", [".nii", ".mha", ".nrrd"])
@pytest.mark.slow
def test_read_image_reads_or_rejects_fuzzed_headers(tmp_path, extension):
    path = save_image(make_image(make_hounsfield_array(), angle=0.2), tmp_path / f"a{extension}")
    for data in iter_corrupt_copies(path.read_bytes(), 300, within=352):
        path.write_bytes(data)
        with contextlib.suppress(UserError):
            image = read_image(path)
            assert np.isfinite([*image.GetOrigin(), *image.GetDirection(), *image.GetSpacing()]).all()


def test_read_mask_rounds_float_labels(tmp_path):
    labels = np.arange(24).reshape(2, 3, 4) % 3
    for stored, variant in ((labels + 1e-5, sitk.sitkUInt8), (labels * 150 - 1e-5, sitk.sitkUInt16)):
        mask = read_mask(save_image(stored, tmp_path / "a.nii"))
        assert mask.GetPixelID() == variant
        assert_images_equal(mask, make_image(np.rint(stored)))
    for stored, expected_error in ((labels / 2, "0.5 that are not integers"), (labels - 1, "from -1 to 1")):
        with pytest.raises(UserError, match=expected_error):
            read_mask(save_image(stored, tmp_path / "a.nii"))


@pytest.mark.parametrize("extension", FORMATS[:4])
def test_write_image_output_is_readable_by_itk(tmp_path, extension):
    image = make_image(make_hounsfield_array(), angle=0.2)
    write_image(image, tmp_path / f"a{extension}")
    assert_images_equal(sitk.ReadImage(str(tmp_path / f"a{extension}")), image)
    assert [path.name for path in tmp_path.iterdir()] == [f"a{extension}"]


@pytest.mark.parametrize("extension", FORMATS[:4])
def test_write_image_preserves_old_file_on_full_disk(tmp_path, extension):
    resource = pytest.importorskip("resource")
    path = save_image(make_hounsfield_array(), tmp_path / f"a{extension}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for shape in ((20, 30, 40), (2, 30, 20)):  # the second fits in a write buffer
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises((UserError, OSError)):
                write_image(make_image(make_hounsfield_array(shape)), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(tmp_path.iterdir()) == [path]
        assert_images_equal(read_image(path), make_image(make_hounsfield_array()))


def test_read_entry_reads_and_names_archive_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(save_image(make_hounsfield_array(), tmp_path / "a.nii"), "a.nii")
        archive.writestr("b.nii", "")
    valid, invalid = walk_files(tmp_path / "all.zip")
    assert_images_equal(read_entry(valid), make_image(make_hounsfield_array()))
    with pytest.raises(UserError, match=r"all\.zip.b\.nii"):
        read_entry(invalid)
