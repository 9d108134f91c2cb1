import gzip
import json
import os
import shutil
import zipfile
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.formats import digests
from nnunet_ext.formats.digests import (
    compute_bytes_digest,
    compute_image_digest,
    compute_image_file_digest,
    compute_legacy_digest,
    get_voxel_digest,
    upgrade_digest,
)
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.utils import digest_cache


def make_image(seed=0, spacing=(0.7675, 0.7675, 2.5), origin=(-170.005, 3.0, 1200.25)):
    image = sitk.GetImageFromArray(np.random.default_rng(seed).integers(-1000, 1000, (4, 5, 6), np.int16))
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    return image


@pytest.fixture
def stable_files(monkeypatch):
    """Let the cache accept files that were written a moment ago."""
    monkeypatch.setattr(digest_cache, "_is_recent", lambda status: False)


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"])
@pytest.mark.parametrize("pixel_type", [sitk.sitkInt16, sitk.sitkFloat64])
def test_image_digest_ignores_format_and_dtype(tmp_path, extension, pixel_type):
    sitk.WriteImage(sitk.Cast(make_image(), pixel_type), file := tmp_path / f"scan{extension}")
    assert compute_image_file_digest(file) == compute_image_digest(make_image())


def test_image_digest_changes_with_one_voxel_or_the_geometry():
    edited = make_image()
    edited[1, 2, 3] += 1
    moved = [make_image(spacing=(0.77, 0.7675, 2.5)), make_image(origin=(-170.005, 3.1, 1200.25))]
    found = [compute_image_digest(image) for image in (make_image(), edited, *moved)]
    assert len(set(found)) == 4
    assert [get_voxel_digest(digest) == get_voxel_digest(found[0]) for digest in found] == [True, False, True, True]


@given(st.permutations(["LR", "PA", "SI"]), st.tuples(*[st.integers(0, 1)] * 3))
def test_voxel_digest_ignores_orientation(axes, sides):
    code = "".join(axis[side] for axis, side in zip(axes, sides, strict=True))
    original, reoriented = (compute_image_digest(sitk.DICOMOrient(make_image(), each)) for each in ("LPS", code))
    assert get_voxel_digest(reoriented) == get_voxel_digest(original)
    assert (reoriented == original) == (code == "LPS")


def test_image_digest_covers_detached_data_and_tiff_spacing(tmp_path, stable_files):
    sitk.WriteImage(make_image(), header := tmp_path / "a.mhd")
    tifffile.imwrite(stack := tmp_path / "b_0000.tif", np.ones((5, 6, 7), np.uint8))
    before = [compute_image_file_digest(file) for file in (header, stack)]
    (tmp_path / "new.raw").write_bytes(bytes(240))
    (tmp_path / "new.raw").replace(tmp_path / "a.raw")
    (tmp_path / "b.json").write_text(json.dumps({"spacing": [2, 1, 1]}))
    assert not set(before) & {compute_image_file_digest(file) for file in (header, stack)}


def test_digest_cache_avoids_reading_until_the_file_changes(tmp_path, monkeypatch, stable_files):
    reads, read = [], digests.read_stored_channels
    monkeypatch.setattr(digests, "read_stored_channels", lambda entry: reads.append(entry) or read(entry))
    files = [tmp_path / patient / "ct.nii" for patient in "ab"]
    for seed, file in enumerate(files):
        file.parent.mkdir()
        sitk.WriteImage(make_image(seed), file)
        os.utime(file, (1, 1))
    first, second = map(compute_image_file_digest, files)
    assert first != second
    assert (compute_image_file_digest(files[0]), len(reads)) == (first, 2)
    ctime = files[0].stat().st_ctime_ns
    while files[0].stat().st_ctime_ns == ctime:
        shutil.copy2(files[1], files[0])  # The path, inode, size and mtime stay.
    assert compute_image_file_digest(files[0]) == second


def test_digest_cache_skips_a_file_that_may_change_within_one_clock_tick(tmp_path, monkeypatch):
    (file := tmp_path / "a").write_bytes(b"1")
    monkeypatch.setattr(digest_cache.time, "time_ns", lambda: file.stat().st_ctime_ns)
    assert [digest_cache.get_cached_digest("test", [file], lambda text=text: text) for text in "ab"] == ["a", "b"]


def test_digest_cache_tolerates_an_unwritable_directory(tmp_path, monkeypatch, stable_files):
    (file := tmp_path / "corrupt.nii.gz").write_bytes(b"no image")
    monkeypatch.setenv("NNUNET_EXT_CACHE", str(file))
    assert compute_image_file_digest(file) == compute_bytes_digest(file)


def test_legacy_digest_matches_format_1(tmp_path):
    content = bytes(range(256)) * 9
    (tmp_path / "plain").write_bytes(content)
    (tmp_path / "gzip").write_bytes(packed := gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("weights", content)
    checksum = [len(content), zlib.crc32(content)]
    for name, value in {"plain": checksum, "gzip": [len(packed), packed[-8:].hex()], "zip": [checksum]}.items():
        assert compute_legacy_digest(tmp_path / name) == compute_json_digest(value)
        assert upgrade_digest(compute_json_digest(value), tmp_path / name, "current") == "current"
        assert upgrade_digest("other", tmp_path / name, "current") == "other"


@pytest.mark.parametrize("parts", [("A", "", ""), ("A_1", "plans_2", ""), ("A", "plans", "my__configuration")])
def test_model_name_round_trips(parts):
    assert ModelName.parse(str(ModelName(*parts))) == parts
