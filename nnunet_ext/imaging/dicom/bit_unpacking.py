"""Decoding of DICOM frames with one bit per pixel, as in a binary SEG. pydicom 3.0 fails on most of their encodings."""

import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, uid

from nnunet_ext.imaging.dicom.files import get_frame_count, iter_stored_frames
from nnunet_ext.imaging.input_validation import check_size

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_RLE_HEADER_BYTES = 64


def iter_one_bit_frames(dataset: Dataset, name: object) -> Iterator[np.ndarray]:
    """Yield each frame as (rows, columns). Call this function inside ``translate_parse_errors``."""
    frame_count, rows, columns = get_frame_count(dataset), dataset.Rows, dataset.Columns
    check_size((frame_count, rows, columns), name)
    syntax, pixel_count = dataset.file_meta.TransferSyntaxUID, rows * columns
    if syntax in uid.UncompressedTransferSyntaxes:  # one stream of bits, so a frame may start within a byte
        stream = np.frombuffer(dataset.PixelData, np.uint8)
        for start in range(0, frame_count * pixel_count, pixel_count):
            bits = np.unpackbits(stream[start // 8 : (start + pixel_count + 7) // 8], bitorder="little")
            yield bits[start % 8 : start % 8 + pixel_count].reshape(rows, columns)
    elif syntax in (uid.RLELossless, _DEFLATED_FRAMES):
        frames = encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count)
        for _, frame in zip(range(frame_count), frames, strict=True):
            if syntax == uid.RLELossless:
                data = imagecodecs.packbits_decode(frame[_RLE_HEADER_BYTES:])
            else:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(frame, pixel_count)
            yield _unpack_frame(np.frombuffer(data, np.uint8), rows, columns)
    else:
        yield from iter_stored_frames(dataset, name)


def _unpack_frame(data: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Unpack a decompressed frame. RLE encoders store one byte per pixel, or pack the bits per frame or per row."""
    pixel_count, row_bytes = rows * columns, (columns + 7) // 8
    if data.size >= pixel_count:
        return data[:pixel_count].reshape(rows, columns)
    bits = np.unpackbits(data, bitorder="little")
    if data.size >= rows * row_bytes:
        return bits[: rows * row_bytes * 8].reshape(rows, -1)[:, :columns]
    return bits[:pixel_count].reshape(rows, columns)
