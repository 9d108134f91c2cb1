"""MetaImage, NRRD and GIPL files. ITK reads them, after they have passed the checks that it omits.

ITK ignores the checksum of compressed voxels, pads a truncated file, and crashes on an invalid ``NDims``.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import SimpleITK as sitk
from isal import isal_zlib
from isal.igzip_lib import IsalError

from nnunet_ext.imaging.archives import FileEntry, extract_temporarily
from nnunet_ext.imaging.input_validation import (
    check_size,
    make_corrupt_file_error,
    to_itk_path,
    translate_memory_errors,
)
from nnunet_ext.utils.errors import UserError

MAX_HEADER_BYTES = 2**24
_CHUNK_SIZE = 2**16
_GZIP_OR_ZLIB = 32 + isal_zlib.MAX_WBITS


class _DataLocation(NamedTuple):
    """Where and how the voxels are stored, according to a header."""

    file: Path
    offset: int
    is_compressed: bool
    is_binary: bool = True


def read_with_itk(entry: FileEntry) -> sitk.Image:
    with extract_temporarily(entry) as path:
        try:
            with translate_memory_errors(path):
                return create_validated_reader(path).Execute()
        except RuntimeError as error:
            raise make_corrupt_file_error(path) from error


def create_validated_reader(path: Path) -> sitk.ImageFileReader:
    """Return a reader for ``path``. Raise a UserError unless the file contains all voxels that its header declares."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(to_itk_path(path))
    if path.suffix.lower() in (".mha", ".mhd"):
        reader.SetImageIO("MetaImageIO")  # ITK recognizes these extensions only in lower case.
        location = _locate_metaimage_data(path)
    else:
        location = _DataLocation(path, 256, False) if path.suffix.lower() == ".gipl" else _locate_nrrd_data(path)
    try:
        reader.ReadImageInformation()
        size = (*reader.GetSize(), reader.GetNumberOfComponents())
        check_size(size, path)
        item_size = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
        if location and not _has_bytes(location, math.prod(size) * (item_size if location.is_binary else 1)):
            raise make_corrupt_file_error(location.file)
    except (RuntimeError, IsalError) as error:  # type: ignore[misc]
        raise make_corrupt_file_error(path) from error
    return reader


def _locate_metaimage_data(path: Path) -> _DataLocation | None:
    fields, header_length = _parse_header(path, rb"(?m)^[ \t]*ElementDataFile\b.*\n?", "=")
    if fields.get("ndims") not in ("2", "3", "4", "5"):
        raise make_corrupt_file_error(path)
    compressed, binary = (fields.get(key, "")[:1].upper() for key in ("compresseddata", "binarydata"))
    name = fields.get("elementdatafile", "")
    file, offset = (path, header_length) if name.upper() == "LOCAL" else (_find_data_file(path, name), 0)
    return _DataLocation(file, offset, compressed in ("T", "1"), binary not in ("F", "0")) if file else None


def _locate_nrrd_data(path: Path) -> _DataLocation | None:
    fields, header_length = _parse_header(path, rb"\n\r?\n|\Z", ":")
    name, encoding = fields.get("datafile"), fields.get("encoding", "").lower()
    file, offset = (path, header_length) if name is None else (_find_data_file(path, name), 0)
    return _DataLocation(file, offset, encoding in ("gz", "gzip"), encoding in ("raw", "gz", "gzip")) if file else None


def _parse_header(path: Path, end_pattern: bytes, separator: str) -> tuple[dict[str, str], int]:
    """Return the fields, with keys in lower case and without spaces, and the length of the header in bytes."""
    with path.open("rb") as file:
        prefix = file.read(MAX_HEADER_BYTES)
    end = re.search(end_pattern, prefix)
    if end is None or end.end() == MAX_HEADER_BYTES:
        raise make_corrupt_file_error(path)
    lines = (line.partition(separator) for line in prefix[: end.end()].decode(errors="surrogateescape").splitlines())
    return {key.strip().replace(" ", "").lower(): value.strip() for key, _, value in lines}, end.end()


def _find_data_file(header: Path, name: str) -> Path | None:
    """Return the data file of a detached header, or None if the voxels are split across a list of files."""
    if name.startswith("LIST") or re.search(r"%\d*d.* \d", name):
        return None
    if "\0" in name or len(name) > 255 or not (header.parent / name).is_file():
        raise UserError(f"{header} needs its data file {name[:255]!r} in the same directory, outside any zip archive.")
    return header.parent / name


def _has_bytes(location: _DataLocation, byte_count: int) -> bool:
    """Return whether the data is at least ``byte_count`` bytes long. Decompressing it also verifies its checksum."""
    if not location.is_compressed:
        return location.file.stat().st_size - location.offset >= byte_count
    decompressor, size = isal_zlib.decompressobj(_GZIP_OR_ZLIB), 0
    with location.file.open("rb") as file:
        file.seek(location.offset)
        while size <= 2 * byte_count + _CHUNK_SIZE and (chunk := decompressor.unused_data or file.read(_CHUNK_SIZE)):
            if decompressor.eof:  # A gzip stream may have several members.
                decompressor = isal_zlib.decompressobj(_GZIP_OR_ZLIB)
            size += len(decompressor.decompress(chunk))
            if decompressor.eof and size >= byte_count:
                return True
    return False
