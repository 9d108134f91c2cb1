"""A PNG overlay of a scan and its masks, with one color for each label."""

import importlib.util
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.hounsfield import looks_like_hounsfield, sample_voxels
from nnunet_ext.imaging.palette import get_label_color, get_label_names

MIN_LESION_MM = 5  # A smaller component is neither the center of an overlay nor listed on a page.
_SOFT_TISSUE_WINDOW, _LUNG_WINDOW = (-160.0, 240.0), (-1350.0, 150.0)
_VIEW_NAMES = ("axial", "coronal", "sagittal")
_TINT_OPACITY = 0.4
_LINE_WIDTH, _FONT_SIZE, _ROW_HEIGHT = 2, 13, 20  # pixels
_TEXT_COLOR = (225, 225, 225)


def overlay_png(
    image: sitk.Image,
    *,
    prediction: sitk.Image | None = None,
    truth: sitk.Image | None = None,
    size: int = 384,
    labels: Mapping[str, ArrayLike] | None = None,
    title: str = "",
    window: tuple[float, float] | None = None,
    axial_only: bool = False,
) -> bytes:
    """Render a scan with the outlines of a prediction and the tinted areas of a reference mask.

    A volume gets an axial, a coronal and a sagittal view, to scale and in radiological orientation. A single slice gets
    one view. Each view is the slice with the largest area of the highest label, taken from ``truth`` unless that is
    empty, so that all predictions of a scan get the same slices. A predicted label that nowhere covers the area of a
    5 mm circle gives way to a lower one.

    Args:
        image: The scan.
        prediction: A mask on the scan's grid, in any axis order, whose labels are outlined.
        truth: A mask on the scan's grid, in any axis order, whose labels are tinted.
        size: The width and height of each view, in pixels.
        labels: The label names for the legend, as in ``dataset.json``.
        title: Text that precedes the legend.
        window: The intensities that map to black and to white. The default depends on the scan and the labels.
        axial_only: Omit the coronal and sagittal views.

    Returns:
        The content of a PNG file.

    Raises:
        UserError: A mask is not on the scan's grid.
    """
    grid = Grid.from_image(image)
    display_grid = grid.reorient_axes("LPI")
    scan = _view_volume(image, display_grid, "The scan")
    masks = {
        name: _view_volume(mask, display_grid, name)
        for name, mask in (("truth", truth), ("prediction", prediction))
        if mask is not None
    }
    spacing = (1.0, *display_grid.spacing[::-1])[-3:]
    guide = next((mask for mask in masks.values() if mask.any()), None)
    min_area = 0 if guide is masks.get("truth") else np.pi / 4 * MIN_LESION_MM**2 / (spacing[1] * spacing[2])
    indices = [length // 2 for length in scan.shape] if guide is None else _select_slices(guide, min_area)
    axes = [scan.shape.index(1)] if 1 in scan.shape else [0] if axial_only else [0, 1, 2]
    planes: list[tuple[Any, ...]] = [(*[slice(None)] * axis, indices[axis]) for axis in axes]
    window = window or select_window(image, [scan[plane][guide[plane] > 0] for plane in planes if guide is not None])

    views = Image.new("RGB", (size * len(axes), size))
    for column, (axis, plane) in enumerate(zip(axes, planes, strict=True)):
        extent = np.delete(np.multiply(scan.shape, spacing), axis)
        height, width = (max(1, round(length * size / extent.max())) for length in extent)
        gray = Image.fromarray(apply_window(scan[plane], window)).resize((width, height), Image.Resampling.BILINEAR)
        view = np.array(gray.convert("RGB"))
        if truth is not None:
            _blend_labels(view, resize_labels(masks["truth"][plane], height, width), _TINT_OPACITY)
        if prediction is not None:
            predicted = resize_labels(masks["prediction"][plane], height, width)
            if truth is not None:  # A dark edge separates the outline from a tint of the same color.
                view[_extract_outline(predicted, _LINE_WIDTH + 1) > 0] //= 4
            _blend_labels(view, _extract_outline(predicted, _LINE_WIDTH), 1)
        views.paste(Image.fromarray(view), (column * size + (size - width) // 2, (size - height) // 2))

    captions = [
        "{} slice {} of {}".format(_VIEW_NAMES[axis], *locate_slice(grid, display_grid, axis, indices[axis]))
        for axis in axes
        if scan.shape[axis] > 1
    ]
    names = get_label_names(labels or {})
    visible = {int(value) for mask in masks.values() for plane in planes for value in np.unique(mask[plane])}
    legend = [(title, 0), *((names.get(value, f"label {value}"), value) for value in sorted(visible - {0}))]
    if len(masks) == 2:
        legend += [("tinted: truth", 0), ("outlined: prediction", 0)]
    png = io.BytesIO()
    _append_text(views, captions, legend).save(png, "PNG", compress_level=1)
    return png.getvalue()


def locate_slice(grid: Grid, display_grid: Grid, axis: int, index: int) -> tuple[int, int]:
    """Return the 1-based number in ``grid`` of slice ``index`` along array ``axis`` of ``display_grid``, and the count.

    Both grids are 3D, and have the same voxels in different axis orders.
    """
    to_stored = np.linalg.solve(grid.affine, display_grid.affine)[:3]
    stored_axis = np.abs(to_stored[:, 2 - axis]).argmax()
    return round(to_stored[stored_axis, 2 - axis] * index + to_stored[stored_axis, 3]) + 1, grid.size[stored_axis]


def select_window(image: sitk.Image, foreground: list[np.ndarray]) -> tuple[float, float]:
    """Return the lung window for CT whose ``foreground`` intensities are mostly air, else the soft-tissue window.

    Other modalities get their 0.5th and 99.5th percentiles.
    """
    if not looks_like_hounsfield(image):
        low, high = np.percentile(sample_voxels(image), [0.5, 99.5])
        return float(low), float(high)
    intensities = np.concatenate([np.empty(0), *foreground])
    return _LUNG_WINDOW if intensities.size and np.median(intensities) < -200 else _SOFT_TISSUE_WINDOW


def apply_window(intensities: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Map the range ``window`` linearly to uint8, and clip the other intensities."""
    low, high = window
    return np.clip((intensities.astype(np.float32) - low) * (255 / max(high - low, 1e-12)), 0, 255).astype(np.uint8)


def _view_volume(image: sitk.Image, grid: Grid, name: str) -> np.ndarray:
    array = reorient_array(sitk.GetArrayViewFromImage(image), Grid.from_image(image), grid, name)
    return array[None] if array.ndim == 2 else array


def _select_slices(mask: np.ndarray, min_area: float) -> list[int]:
    """Return, for each axis, the index of the slice with the largest area of one label.

    That label is the highest with ``min_area`` pixels in an axial slice, or else the highest.
    """
    highest, candidates = mask.max(axis=(1, 2)), []
    for value in range(int(highest.max()), 0, -1):
        areas = [np.zeros(length, int) for length in mask.shape]
        for index in np.flatnonzero(highest >= value):
            if (plane := mask[index] == value).any():
                areas[0][index] = np.count_nonzero(plane)
                areas[1] += plane.sum(axis=1, dtype=np.int32)
                areas[2] += plane.sum(axis=0, dtype=np.int32)
        candidates.append([int(area.argmax()) for area in areas])
        if areas[0].max() >= min_area:
            return candidates[-1]
    return candidates[0]


def resize_labels(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a 2D label array by nearest-neighbor sampling."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(labels.shape, (height, width), strict=True)
    )
    return labels[np.ix_(rows, columns)]


def _extract_outline(labels: np.ndarray, line_width: int) -> np.ndarray:
    """Keep each label only within ``line_width`` pixels of its border with a lower label."""
    (height, width), padded = labels.shape, np.pad(labels, line_width)
    shifts = ((0, line_width), (2 * line_width, line_width), (line_width, 0), (line_width, 2 * line_width))
    return labels * np.any([padded[y : y + height, x : x + width] < labels for y, x in shifts], axis=0)


def _blend_labels(view: np.ndarray, labels: np.ndarray, opacity: float) -> None:
    pixels = np.nonzero(labels)
    values, inverse = np.unique(labels[pixels], return_inverse=True)
    colors = np.reshape([get_label_color(int(value)) for value in values], (-1, 3))
    view[pixels] = np.rint((1 - opacity) * view[pixels] + opacity * colors[inverse])


def _append_text(views: Image.Image, captions: list[str], legend: list[tuple[str, int]]) -> Image.Image:
    """Add a caption below each view, and a line-wrapped legend of (text, label value). Value 0 gets no swatch."""
    font = _load_font()
    entries: list[tuple[int, int, str, int]] = []
    left, top = _FONT_SIZE // 2, views.height + (_ROW_HEIGHT if captions else 0) + 3
    for text, value in legend:
        if text := "".join(character if character.isprintable() else "?" for character in text[:80]):
            width = round(font.getlength(text)) + _ROW_HEIGHT * bool(value)
            if entries and left + width > views.width:
                left, top = _FONT_SIZE // 2, top + _ROW_HEIGHT
            entries.append((left, top, text, value))
            left += width + _ROW_HEIGHT
    canvas = Image.new("RGB", (views.width, top + _ROW_HEIGHT * bool(entries)))
    canvas.paste(views)
    draw = ImageDraw.Draw(canvas)
    for column, caption in enumerate(captions):
        draw.text(((column + 0.5) * views.width / len(captions), views.height + 3), caption, _TEXT_COLOR, font, "ma")
    for left, top, text, value in entries:
        if value:
            draw.rectangle((left, top + 1, left + _FONT_SIZE, top + 1 + _FONT_SIZE), get_label_color(value))
        draw.text((left + _ROW_HEIGHT * bool(value), top), text, _TEXT_COLOR, font)
    return canvas


def _load_font() -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, which has far more glyphs than Pillow's, without importing matplotlib."""
    matplotlib: Any = importlib.util.find_spec("matplotlib")
    return ImageFont.truetype(Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", _FONT_SIZE)
