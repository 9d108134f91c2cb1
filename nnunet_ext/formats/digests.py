"""Content digests: an image is identified by its voxels and geometry, and weights by their tensors.

A digest distinguishes different content, short of forgery. It does not depend on a file's name, timestamps, format or
compression. The digests of files are cached by ``utils.digest_cache``.
"""

import hashlib
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import xxhash
from isal import isal_zlib

from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.reading import read_stored_channels
from nnunet_ext.imaging.reading.raster import TIFF_EXTENSIONS, find_spacing_file
from nnunet_ext.upstream.checkpoint_arrays import read_weight_arrays
from nnunet_ext.utils.digest_cache import DigestCacheEntry, get_cached_digest
from nnunet_ext.utils.errors import UserError

_DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")
_DETACHED_DATA_SUFFIXES = (".raw", ".zraw", ".raw.gz")
# Geometry is quantized, so that it survives a round trip through float32. The offset keeps round decimal values away
# from the boundaries between two steps.
_ORIGIN_STEP, _COSINE_STEP, _SPACING_STEP, _STEP_OFFSET = 0.01, 0.001, 0.0001, 0.618034


def compute_image_digest(*channels: sitk.Image) -> str:
    """Return ``VOXELS-GEOMETRY`` for the channels of one file. Values count as float32, as nnU-Net reads them."""
    voxels, grid = xxhash.xxh3_64(), Grid.from_image(channels[0])
    for channel in channels:
        array = _orient_canonically(sitk.GetArrayViewFromImage(channel), grid)
        voxels.update(str(array.squeeze().shape).encode())
        for plane in array if array.ndim == 3 else [array]:
            values = plane.astype(np.float32, order="C")
            if plane.dtype.kind == "f":
                values += 0  # Turns -0.0 into 0.0.
            voxels.update(values.data)
    steps = [*grid.direction.ravel() / _COSINE_STEP, *grid.origin / _ORIGIN_STEP, *np.log(grid.spacing) / _SPACING_STEP]
    geometry = compute_json_digest([grid.size, np.floor(np.add(steps, _STEP_OFFSET)).astype(np.int64).tolist()])
    return f"{voxels.hexdigest()}-{geometry[:8]}"


def get_voxel_digest(image_digest: str) -> str:
    """Return the part of an image digest that depends only on the voxel values, in any axis order."""
    return image_digest.partition("-")[0]


def compute_image_file_digest(path: Path) -> str:
    """Return ``compute_image_digest`` of a file. A file that is no valid image is identified by its bytes."""

    def compute_digest() -> str:
        try:
            return compute_image_digest(*read_stored_channels(FileEntry(path)))
        except UserError:
            return compute_bytes_digest(path)

    files = _list_image_files(path)
    return get_cached_digest("image", files, compute_digest) if files else compute_digest()


def compute_mask_file_digest(path: Path) -> str:
    """Return the digest of a dataset's mask. For TIFF it omits the spacing file, which nnU-Net does not copy."""
    digest = compute_image_file_digest(path)
    return get_voxel_digest(digest) if path.name.lower().endswith(TIFF_EXTENSIONS) else digest


def read_and_cache_digest(path: Path) -> list[sitk.Image]:
    """Return ``read_stored_channels`` of a file, and cache its digest so that this needs no second read."""
    entry = DigestCacheEntry("image", _list_image_files(path) or [path])
    channels = read_stored_channels(FileEntry(path))
    if entry.is_stable and entry.load() is None:
        entry.store(compute_image_digest(*channels))
    return channels


def compute_weights_digest(arrays: Iterable[np.ndarray]) -> str:
    """Return the digest of the bytes of a state dict's tensors, given in its order."""
    return compute_json_digest([isal_zlib.crc32(np.ravel(array).view(np.uint8).data) for array in arrays])


def compute_checkpoint_digest(path: Path) -> str:
    """Return ``compute_weights_digest`` of a checkpoint. A file that cannot be parsed is identified by its bytes."""

    def compute_digest() -> str:
        try:
            return compute_weights_digest(read_weight_arrays(path).values())
        except UserError:
            return compute_bytes_digest(path)

    return get_cached_digest("weights", [path], compute_digest)


def compute_bytes_digest(path: Path) -> str:
    """Return the digest of a file's bytes."""

    def compute_digest() -> str:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

    return get_cached_digest("bytes", [path], compute_digest)


def compute_legacy_digest(path: Path) -> str:
    """Return the digest that records of format 1 store: that of the size and the CRC-32 of the file as it is stored."""

    def compute_digest() -> str:
        size = path.stat().st_size
        with path.open("rb") as stream:
            magic = stream.read(4)
            if magic.startswith(b"\x1f\x8b") and size > 8:
                stream.seek(-8, os.SEEK_END)
                return compute_json_digest([size, stream.read().hex()])
            if magic == b"PK\x03\x04":
                with suppress(zipfile.BadZipFile), zipfile.ZipFile(stream) as archive:
                    return compute_json_digest([[entry.file_size, entry.CRC] for entry in archive.infolist()])
            stream.seek(0)
            checksum = 0
            while chunk := stream.read(2**20):
                checksum = isal_zlib.crc32(chunk, checksum)
        return compute_json_digest([size, checksum])

    return get_cached_digest("legacy", [path], compute_digest)


def upgrade_digest(recorded: str, path: Path, current: str) -> str:
    """Return ``current``, the content digest of ``path``, if ``recorded`` is its legacy digest; else ``recorded``."""
    return current if recorded == current or recorded == compute_legacy_digest(path) else recorded


def _orient_canonically(array: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a view of a (z, y, x) or (y, x) array whose axes are closest to the world's, in their direction."""
    world_axes = np.abs(grid.direction).argmax(axis=0)
    flipped = np.flatnonzero(grid.direction[world_axes, np.arange(array.ndim)] < 0)
    return np.flip(array.T, tuple(flipped)).transpose(np.argsort(world_axes, kind="stable")).T


def _list_image_files(path: Path) -> list[Path]:
    """Return all files that make up an image, or none if a detached header keeps its data under another name."""
    if path.suffix.lower() in _DETACHED_HEADER_SUFFIXES:
        data_files = [file for suffix in _DETACHED_DATA_SUFFIXES if (file := path.with_suffix(suffix)).exists()]
        return [path, *data_files] if data_files else []
    spacing_file = find_spacing_file(FileEntry(path))
    return [path, spacing_file.path] if spacing_file else [path]
