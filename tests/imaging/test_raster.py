import contextlib
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.tif_reader_writer import Tiff3DIO
from PIL import Image

from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.geometry import get_nnunet_properties
from nnunet_ext.imaging.reading import read_channels, read_image, read_mask, read_stored, write_image
from nnunet_ext.imaging.reading.raster import is_tiff_volume
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import iter_corrupt_copies, make_hounsfield_array, make_image

SPACING_JSON = '{"spacing": [2, 0.75, 0.5]}'


def assert_matches_reader(path, reader):
    expected, properties = reader().read_images([str(path)])
    channels = read_channels(path)
    np.testing.assert_array_equal([np.array(sitk.GetArrayFromImage(part), ndmin=3) for part in channels], expected)
    assert get_nnunet_properties(channels[0])["spacing"] == list(properties["spacing"])


@pytest.mark.upstream
@pytest.mark.parametrize("has_spacing", [True, False])
@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"metadata": None}, {"byteorder": ">"}], ids=str)
def test_read_channels_matches_upstream_on_tiff_volume(tmp_path, options, has_spacing):
    tifffile.imwrite(path := tmp_path / "a_0000.tif", make_hounsfield_array(), **options)
    if has_spacing:
        (tmp_path / "a.json").write_text(SPACING_JSON)
    assert is_tiff_volume(FileEntry(path))
    assert_matches_reader(path, Tiff3DIO)


@pytest.mark.upstream
@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tiff"])
@pytest.mark.parametrize("shape", [(7, 9), (7, 9, 3)])
def test_read_channels_matches_upstream_on_2d_raster(tmp_path, name, shape):
    Image.fromarray(make_hounsfield_array(shape).astype(np.uint8)).save(tmp_path / name)
    assert not is_tiff_volume(FileEntry(tmp_path / name))
    assert_matches_reader(tmp_path / name, NaturalImage2DIO)


def test_read_channels_treats_planar_color_with_spacing_file_as_volume(tmp_path):
    array = make_hounsfield_array((3, 7, 9)).astype(np.uint8)
    tifffile.imwrite(path := tmp_path / "a_0000.tif", array, photometric="rgb", planarconfig="separate")
    assert len(read_channels(path)) == 3
    (tmp_path / "a.json").write_text(SPACING_JSON)
    assert_matches_reader(path, Tiff3DIO)
    (tmp_path / "a.json").rename(tmp_path / "a.JSON")
    assert read_image(path).GetSpacing() == (0.5, 0.75, 2)


def test_write_image_writes_tiff_spacing_that_upstream_reads(tmp_path):
    array = (make_hounsfield_array((3, 7, 9)) > 0).astype(np.uint8)
    write_image(make_image(array), tmp_path / "out" / "p_0001.tif")
    actual, properties = Tiff3DIO().read_seg(str(tmp_path / "out" / "p_0001.tif"))
    np.testing.assert_array_equal(actual[0], array)
    assert properties["spacing"] == [2, 0.75, 0.5]
    entries = walk_files(tmp_path / shutil.make_archive(tmp_path / "all", "zip", tmp_path / "out"))
    assert read_stored(max(entries)).GetSpacing() == (0.5, 0.75, 2)


def test_read_mask_returns_palette_indices(tmp_path):
    raster = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    raster.putpalette([0, 0, 0, 200, 0, 0, 0, 100, 0])
    raster.save(tmp_path / "a.png")
    assert sitk.GetArrayFromImage(read_mask(tmp_path / "a.png")).tolist() == [[0, 1, 2]]
    assert sitk.GetArrayFromImage(read_channels(tmp_path / "a.png")[0]).tolist() == [[0, 200, 0]]


@pytest.mark.parametrize("data", [[], {}, {"spacing": [1, 1]}, {"spacing": [1, 0, 1]}, {"spacing": "111"}], ids=str)
def test_read_image_rejects_invalid_spacing_file(tmp_path, data):
    tifffile.imwrite(tmp_path / "a.tif", make_hounsfield_array())
    (tmp_path / "a.json").write_text(json.dumps(data))
    with pytest.raises(UserError, match=r"a\.json: .* expected three positive numbers"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"metadata": None}, {"imagej": True}], ids=str)
def test_read_image_never_returns_part_of_truncated_tiff(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "a.tif", make_hounsfield_array(), **options)
    data = path.read_bytes()
    for length in range(0, len(data), 61):
        path.write_bytes(data[:length])
        try:
            image = read_image(path)
        except UserError as error:
            assert "truncated" in str(error)
        else:
            np.testing.assert_array_equal(sitk.GetArrayFromImage(image), make_hounsfield_array())


def test_read_image_raises_only_user_errors_on_corrupt_tiff(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", make_hounsfield_array())
    for data in iter_corrupt_copies(path.read_bytes(), 50, within=300):
        path.write_bytes(data)
        with contextlib.suppress(UserError):
            assert read_image(path).GetDimension() in (2, 3)
