"""Single DICOM files: headers, frame positions and pixel data.

No error message quotes a header value, or a pydicom error that might contain one.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import Dataset, encaps, filereader, pixels, uid
from pydicom.dataelem import RawDataElement

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.input_validation import check_size, make_corrupt_file_error
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.global_state import suppress_dicom_warnings

MAX_FILE_BYTES = 2**31
MAX_INFLATED_BYTES = 2**29
MAX_FRAME_SIDE = 8192
_PREAMBLE_BYTES = 128
_UNDEFINED_LENGTH = 0xFFFFFFFF


@contextmanager
def translate_parse_errors(name: object) -> Iterator[None]:
    """Convert any error from pydicom to a CorruptFileError that names the file."""
    try:
        with suppress_dicom_warnings():
            yield
    except (UserError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # pydicom parses lazily, and a corrupt file raises many exception types.
        raise make_corrupt_file_error(name) from error


def is_dicom(entry: FileEntry) -> bool:
    """Return whether a file has DICOM's magic number or extension, or begins like a legacy file without a preamble."""
    if entry.name.lower().endswith((".dcm", ".ima")):
        return True
    with entry.open() as stream:
        start = stream.read(_PREAMBLE_BYTES + 4)
    if len(start) < _PREAMBLE_BYTES + 4 and not start[:_PREAMBLE_BYTES].strip(
        b"\0"
    ):  # a slice truncated by a failed copy
        return entry.name[-1].isdigit()
    return start[_PREAMBLE_BYTES:] == b"DICM" or start[:4] in (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")


def read_dataset(entry: FileEntry, *, with_pixels: bool = True, tags: list[Any] | None = None) -> Dataset:
    """Parse a file. Call this function, and use its result, inside ``translate_parse_errors``."""
    if entry.size > MAX_FILE_BYTES:
        raise UserError(f"{entry} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a DICOM file. Split it.")
    with entry.open() as stream:
        _check_inflated_size(stream, entry)
        dataset = pydicom.dcmread(stream, stop_before_pixels=not with_pixels, force=True, specific_tags=tags)
    last = dataset.get_item(max(dataset.keys())) if dataset else None  # pydicom accepts a truncated last value.
    if isinstance(last, RawDataElement) and len(last.value or b"") < last.length < _UNDEFINED_LENGTH:
        raise make_corrupt_file_error(entry)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    return dataset


def get_nested_items(items: list[Dataset], *keywords: str) -> list[Dataset]:
    """Return all items at the end of a path of nested sequences. An absent sequence counts as empty."""
    for keyword in keywords:
        items = [child for item in items for child in item.get(keyword) or []]
    return items


def get_frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def get_frame_value(dataset: Dataset, frame: int, group: str, keyword: str) -> Any:
    """Return an attribute of one frame from the functional groups or the top level, or None if it is absent."""
    for sequence, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        if (groups := dataset.get(sequence)) and (items := groups[index].get(group)) and keyword in items[0]:
            return items[0].get(keyword)
    return dataset.get(keyword)


def get_frame_plane(dataset: Dataset, frame: int) -> np.ndarray | None:
    """Return the world vectors to the next column, the next row and the first pixel, as (3, 3). None if invalid."""
    position = get_frame_value(dataset, frame, "PlanePositionSequence", "ImagePositionPatient")
    cosines = get_frame_value(dataset, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = get_frame_value(dataset, frame, "PixelMeasuresSequence", "PixelSpacing")
    if not (position and cosines and spacing):
        return None
    axes = np.array(cosines, float).reshape(2, 3)
    row_spacing, column_spacing = map(float, spacing)
    if not (np.abs(axes @ axes.T - np.eye(2)).max() < 0.02 and row_spacing > 0 and column_spacing > 0):
        return None
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    plane = np.array([axes[0] * column_spacing, axes[1] * row_spacing, np.array(position, float)])
    return plane if np.isfinite(plane).all() else None


def iter_stored_frames(dataset: Dataset, name: object) -> Iterator[np.ndarray]:
    """Yield the decoded frames, without the rescale slope and intercept."""
    shape = (get_frame_count(dataset), dataset.Rows, dataset.Columns)
    check_size(shape, name)
    if max(shape[1:]) > MAX_FRAME_SIDE:  # Decoders allocate a frame before they read its data.
        raise UserError(f"{name} declares slices larger than the limit of {MAX_FRAME_SIDE} pixels per side. Crop them.")
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit):
        yield from _iter_jpeg_frames(dataset, shape)
    elif not _has_decoder(syntax):
        raise UserError(f"{name} has a transfer syntax that no installed decoder supports. Export it uncompressed.")
    elif syntax.is_compressed:  # iter_pixels fails on JPEG 2000 whose sign needs correcting
        yield from pixels.pixel_array(dataset).reshape(shape)
    else:
        yield from pixels.iter_pixels(dataset)


def _has_decoder(syntax: uid.UID) -> bool:
    try:
        return pixels.get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _iter_jpeg_frames(dataset: Dataset, shape: tuple[int, int, int]) -> Iterator[np.ndarray]:
    """Decode lossless and 12-bit JPEG. pydicom's decoder is GPL, and ITK's can crash on a corrupt file."""
    item_size, unused_bits = dataset.BitsAllocated // 8, dataset.BitsAllocated - dataset.BitsStored
    for frame in encaps.generate_frames(dataset.PixelData, number_of_frames=shape[0]):
        if b"\xff\xd9" not in frame[-16:]:
            raise ValueError("The JPEG stream has no end marker.")
        stored = imagecodecs.jpeg8_decode(frame, out=np.empty(shape[1:], f"u{item_size}"))
        yield (stored << unused_bits).view(f"{'ui'[dataset.PixelRepresentation]}{item_size}") >> unused_bits


def _check_inflated_size(stream: IO[bytes], name: object) -> None:
    """Limit the size of a deflated file, which pydicom fully decompresses even to read its header."""
    start = stream.read(2**12)
    if uid.DeflatedExplicitVRLittleEndian.encode() in start:
        meta = io.BytesIO(start[_PREAMBLE_BYTES + 4 :])
        filereader.read_dataset(meta, False, True, stop_when=lambda tag, *_: tag.group != 2)
        stream.seek(_PREAMBLE_BYTES + 4 + meta.tell())
        decompressor, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not decompressor.eof and (chunk := stream.read(2**14)):
            if (size := size + len(decompressor.decompress(chunk))) > MAX_INFLATED_BYTES:
                limit = MAX_INFLATED_BYTES >> 20
                raise UserError(f"{name} decompresses to more than the limit of {limit} MiB. Export it uncompressed.")
    stream.seek(0)
