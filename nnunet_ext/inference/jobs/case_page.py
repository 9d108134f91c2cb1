"""The self-contained HTML page of one case: a viewer of its axial slices, and its measurements."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from isal import isal_zlib
from PIL import Image

from nnunet_ext.imaging.lesions import Structures
from nnunet_ext.imaging.overlay import apply_window, resize_labels, select_window
from nnunet_ext.inference.jobs.records import CaseRecord
from nnunet_ext.inference.jobs.templates import format_color, is_listed, render_template
from nnunet_ext.inference.measurement.axes import LesionAxes
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan

MAX_IMAGE_BYTES = 4_400_000  # of base64 text, which leaves room for the rest of a page of 5 MB
MAX_SLICE_COUNT = 300  # besides those on which a lesion was measured
# The largest side in pixels and the JPEG quality, in the order in which they are tried.
_ENCODINGS = ((1024, 80), (512, 80), (512, 65), (512, 50), (384, 55), (256, 55), (192, 50), (128, 50), (64, 50))
_SAMPLE_COUNT = 8


def render_case_page(
    scan: LabeledScan, record: CaseRecord, axes: Sequence[LesionAxes], structures: Structures
) -> bytes:
    """``axes`` has an item for each of ``record.lesions``."""
    listed = [(row, lesion) for row, lesion in zip(record.lesions, axes, strict=True) if is_listed(row)]
    stride = -(-len(scan.mask) // MAX_SLICE_COUNT)
    indices = sorted({*range(0, len(scan.mask), stride), *(lesion.slice_index for _, lesion in listed)})
    if listed:
        start = max(listed, key=lambda item: item[1].long_length)[1].slice_index
    else:
        areas = [np.count_nonzero(scan.mask[index]) for index in indices]
        start = indices[int(np.argmax(areas)) if any(areas) else len(indices) // 2]
    window = select_window(scan.image, [scan.intensities[start][scan.mask[start] > 0]])
    (height, width), slices = _encode_slices(scan, indices, window)
    shape = np.array(scan.mask.shape[1:])
    viewer: dict[str, Any] = {
        "width": width,
        "height": height,
        "aspectRatio": float(np.divide(*(shape * scan.pixel_spacing)[::-1])),
        "bytesPerLabel": scan.mask.itemsize,
        "colors": {value: format_color(value) for values in structures.values() for value in values if value},
        "slices": slices,
        "sliceNumbers": [scan.get_slice_number(index) for index in indices],
        "sliceCount": len(scan.mask),
        "start": indices.index(start),
        "lesions": [
            {
                "label": row["label"],
                "lesion": row["lesion"],
                "position": indices.index(lesion.slice_index),
                # Rows of (x, y), as fractions of the image's width and height.
                "longEnds": ((lesion.long_ends + 0.5) / shape)[:, ::-1].round(5).tolist(),
                "shortEnds": ((lesion.short_ends + 0.5) / shape)[:, ::-1].round(5).tolist(),
                "text": f"{row['long_axis_mm']:.1f} mm" if "long_axis_mm" in row else "",
            }
            for row, lesion in listed
        ],
    }
    is_axial = len(scan.grid.size) == 3 and scan.has_scale and scan.grid.orientation == "LPI"
    variables = {"case": record, "viewer": viewer, "window": window, "stride": stride, "is_axial": is_axial}
    return render_template("case.html.j2", structures, is_downscaled=(height, width) != tuple(shape), **variables)


def _encode_slices(
    scan: LabeledScan, indices: Sequence[int], window: tuple[float, float]
) -> tuple[tuple[int, int], list[tuple[str, str]]]:
    """Return the (height, width) and the slices in the best of ``_ENCODINGS`` that fits ``MAX_IMAGE_BYTES``."""
    height, width = scan.mask.shape[1:]
    for max_side, quality in _ENCODINGS:
        scale = min(1, max_side / max(height, width))
        shape = max(1, round(height * scale)), max(1, round(width * scale))
        for subset in (indices[:: -(-len(indices) // _SAMPLE_COUNT)], indices):  # The sample predicts the total.
            slices = [_encode_slice(scan, index, window, shape, quality) for index in subset]
            fits = sum(len(text) for pair in slices for text in pair) * len(indices) <= MAX_IMAGE_BYTES * len(subset)
            if not fits and max_side != _ENCODINGS[-1][0]:
                break
        else:
            break
    return shape, slices


def _encode_slice(
    scan: LabeledScan, index: int, window: tuple[float, float], shape: tuple[int, int], quality: int
) -> tuple[str, str]:
    """Return, in base64, a JPEG of the intensities and the zlib-compressed labels, which are empty if all are 0."""
    gray, labels = Image.fromarray(apply_window(scan.intensities[index], window)), scan.mask[index]
    if shape != labels.shape:
        gray, labels = gray.resize(shape[::-1], Image.Resampling.BILINEAR), resize_labels(labels, *shape)
    gray.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
    compressed = (
        isal_zlib.compress(labels.astype(labels.dtype.newbyteorder("<"), order="C").data) if labels.any() else b""
    )
    return base64.b64encode(jpeg.getbuffer()).decode(), base64.b64encode(compressed).decode()
