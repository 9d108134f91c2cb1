"""NIfTI files. The geometry comes from ITK, and the voxels are read by this module.

ITK's own reader silently pads a truncated file with zeros, and takes the voxels of ``a.nii.gz`` from an ``a.nii`` in
the same directory.
"""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import SimpleITK as sitk
from isal import igzip
from isal.igzip_lib import IsalError
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from nnunet_ext.imaging.archives import MAX_EXPANSION, FileEntry
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.input_validation import CorruptFileError, check_size, make_corrupt_file_error, zero_nonfinite
from nnunet_ext.imaging.reading.raster import create_scalar_image
from nnunet_ext.imaging.slice_stack import MAX_SHEAR
from nnunet_ext.utils.errors import UserError

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])  # its own inverse
_GEOMETRY_FIELDS = """dim pixdim xyzt_units qform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z
sform_code srow_x srow_y srow_z"""
_CHUNK_SIZE = 2**20
_VOXEL_OFFSET = 352
_PARSE_ERRORS: Any = (EOFError, igzip.BadGzipFile, IsalError, HeaderDataError, KeyError, ValueError)


def read_nifti(entry: FileEntry) -> list[sitk.Image]:
    """Read one image per channel or time point. If ITK rejects the header as sheared, the axes are sheared."""
    with _open_stream(entry) as (stream, max_bytes):
        header = _read_header(stream, entry)
        array = _read_voxels(stream, header, max_bytes, entry)
    if array.dtype.names:  # RGB or RGBA, to which no scaling applies
        return create_channels(array.view(np.uint8).reshape(array.size, -1).T, header, entry)
    return create_channels(_apply_scaling(zero_nonfinite(array), header), header, entry)


def create_channels(array: np.ndarray, header: Nifti1Header, name: object) -> list[sitk.Image]:
    """Split voxels in file order, with x varying fastest and channels slowest, into images with ITK's geometry."""
    geometry = _resolve_geometry(header, name)
    size = geometry.size if isinstance(geometry, Grid) else geometry.GetSize()
    images = [create_scalar_image(channel, name) for channel in array.reshape(-1, *size[::-1])]
    for image in images:
        if isinstance(geometry, Grid):
            geometry.apply_to_image(image)
        else:  # A Grid would round the spacing, which must equal nnU-Net's to the last bit.
            spacing = np.array(geometry.GetSpacing())
            image.SetSpacing(np.abs(spacing).tolist())
            direction = np.reshape(geometry.GetDirection(), (len(size), -1)) * np.sign(spacing)
            image.SetDirection(direction.ravel().tolist())
            image.SetOrigin(geometry.GetOrigin())
    return images


def read_geometry_header(entry: FileEntry) -> Nifti1Header:
    """Read a header that has only the geometry fields of the file. The other fields may identify the patient."""
    with _open_stream(entry) as (stream, _):
        return copy_geometry_fields(_read_header(stream, entry))


def copy_geometry_fields(header: Nifti1Header) -> Nifti1Header:
    copy = Nifti1Header()
    for key in _GEOMETRY_FIELDS.split():
        copy[key] = header[key]
    return copy


def get_nibabel_grid(header: Nifti1Header) -> Grid | None:
    """Return the grid that nibabel gives a volume, by the sform if there is one. None if it is degenerate or 2D."""
    try:
        with np.errstate(all="ignore"):
            grid = Grid(tuple(header["dim"][1:4].tolist()), _LPS_TO_RAS @ header.get_best_affine())
            is_valid = np.isfinite(grid.affine).all() and grid.voxel_volume > grid.spacing.prod() / 4
    except _PARSE_ERRORS:
        return None
    return grid if is_valid and header["dim"][0] >= 3 else None


def apply_nibabel_geometry(images: list[sitk.Image], header: Nifti1Header, always: bool, name: object) -> None:
    """Set nibabel's geometry on 3D ``images`` in place, if it is sheared or ``always`` is true.

    Of a header's two transforms, only the sform can express shear. ITK may prefer the qform; nibabel does not.
    """
    if images[0].GetDimension() != 3:
        return
    grid = get_nibabel_grid(header)
    if grid is None and always:
        raise make_corrupt_file_error(name)
    if grid and (always or grid.shear > MAX_SHEAR):
        for image in images:
            if not np.allclose(grid.affine, Grid.from_image(image).affine, atol=1e-5):
                grid.apply_to_image(image)


def write_nifti(image: sitk.Image, path: Path, geometry_header: Nifti1Header | None = None) -> None:
    """Write a ``.nii`` or ``.nii.gz`` file. The latter is compressed from a temporary ``.nii`` in the same directory.

    ``geometry_header`` is that of a scan with the same voxels, and replaces the geometry of ``image``.
    """
    uncompressed_path = path.with_name(path.name.removesuffix(".gz"))
    array, grid = sitk.GetArrayViewFromImage(image), Grid.from_image(image)
    if geometry_header is None and array.ndim == 3 and grid.shear > 1e-4:  # ITK would make the axes perpendicular.
        geometry_header = Nifti1Header()
        geometry_header.set_qform(_LPS_TO_RAS @ grid.affine, code=int(grid.shear <= MAX_SHEAR))
        geometry_header.set_sform(_LPS_TO_RAS @ grid.affine, code=1)
    if geometry_header is None:
        sitk.WriteImage(image, str(uncompressed_path))
    else:
        header = geometry_header.copy()
        header["dim"], header["vox_offset"] = _make_dim_field(grid.size), _VOXEL_OFFSET
        header.set_data_dtype(array.dtype)
        header.set_slope_inter(1, 0)
        with uncompressed_path.open("wb") as file:
            file.writelines([header.binaryblock, bytes(4), array.data])
    if uncompressed_path.stat().st_size < _VOXEL_OFFSET + array.nbytes:
        raise make_corrupt_file_error(uncompressed_path)  # ITK does not detect a full disk
    if uncompressed_path != path:
        with uncompressed_path.open("rb") as source, path.open("wb") as file:  # noqa: SIM117
            with igzip.IGzipFile("", "wb", 1, file, 0) as target:
                shutil.copyfileobj(source, target, _CHUNK_SIZE)
        uncompressed_path.unlink()


def _make_dim_field(size: tuple[int, ...]) -> list[int]:
    return [len(size), *size, *[1] * (7 - len(size))]


@contextmanager
def _open_stream(entry: FileEntry) -> Iterator[tuple[Any, int]]:
    """Yield the decompressed stream, and an upper bound on its length in bytes."""
    with entry.open() as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            yield (igzip.IGzipFile(fileobj=file), entry.size * MAX_EXPANSION) if is_compressed else (file, entry.size)
        except _PARSE_ERRORS as error:
            raise make_corrupt_file_error(entry) from error


def _read_header(stream: IO[bytes], name: object) -> Nifti1Header:
    block = stream.read(Nifti1Header.sizeof_hdr)
    if block[344:347] == b"n+1" and len(block) == Nifti1Header.sizeof_hdr:
        return Nifti1Header(block, check=False)
    block += stream.read(Nifti2Header.sizeof_hdr - len(block))
    if block[4:7] == b"n+2" and len(block) == Nifti2Header.sizeof_hdr:
        return Nifti2Header(block, check=False)
    raise CorruptFileError(f"{name} does not begin with a complete NIfTI header. Copy, download or export it again.")


def _read_voxels(stream: Any, header: Nifti1Header, max_bytes: int, name: object) -> np.ndarray:
    """Read the stored values as a flat array in native byte order."""
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    check_size(shape, name)
    if (dtype.kind not in "iuf" and not dtype.names) or dtype.itemsize > 8:
        raise UserError(f"{name} has the data type {dtype}, expected real numbers. Save one file per channel.")
    start, length = max(float(header["vox_offset"]), header.sizeof_hdr), math.prod(shape) * dtype.itemsize
    if len(shape) < 2 or not start + length <= max_bytes:
        raise make_corrupt_file_error(name)
    stream.seek(int(start))
    buffer = np.empty(length, np.uint8)  # Pages are committed only as they are written.
    if sum(stream.readinto(buffer[offset : offset + _CHUNK_SIZE]) for offset in range(0, length, _CHUNK_SIZE)) < length:
        raise make_corrupt_file_error(name)
    stream.read(_CHUNK_SIZE)  # gzip verifies its checksum at the end of the stream.
    return buffer.view(dtype).astype(dtype.newbyteorder("="), copy=False)


def _apply_scaling(array: np.ndarray, header: Nifti1Header) -> np.ndarray:
    """Apply the slope and intercept to a flat array, with ITK's types and rounding."""
    slope, intercept = (float(header[key]) if np.isfinite(header[key]) else 0.0 for key in ("scl_slope", "scl_inter"))
    slope = slope or 1.0
    if (slope, intercept) == (1, 0):
        return array
    scaled = array.astype(array.dtype if array.dtype.kind == "f" else np.float32, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, scaled.size, _CHUNK_SIZE):
            chunk = scaled[start : start + _CHUNK_SIZE]
            chunk[:] = chunk.astype(np.float64) * slope + intercept
    return scaled


def _resolve_geometry(source_header: Nifti1Header, name: object) -> sitk.ImageFileReader | Grid:
    """Return the geometry of one channel as ITK reads it or, if ITK rejects it as sheared, the sform's grid."""
    header, shape = copy_geometry_fields(source_header), source_header.get_data_shape()
    is_2d_vector = source_header["intent_code"] == 1007 and shape[2:4] == (1, 1)  # how ITK stores one
    header["dim"], header["vox_offset"] = _make_dim_field(shape[: 2 if is_2d_vector else 3]), _VOXEL_OFFSET
    with suppress(RuntimeError):
        return _read_itk_geometry(header)
    if (grid := get_nibabel_grid(header)) and header["sform_code"]:
        if grid.shear > MAX_SHEAR:
            return grid
        header.set_qform(header.get_sform(), code=1)  # takes the nearest rotation
        header.set_sform(None, code=0)
        with suppress(RuntimeError):
            return _read_itk_geometry(header)
    raise make_corrupt_file_error(name)


def _read_itk_geometry(header: Nifti1Header) -> sitk.ImageFileReader:
    """Let ITK parse ``header``. It has complex rules for choosing between the two transforms, which nnU-Net follows."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "header.nii")
        path.write_bytes(header.binaryblock + bytes(4))
        reader = sitk.ImageFileReader()
        reader.SetImageIO("NiftiImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    return reader
