"""The color of each label value, shared by overlays, HTML pages and DICOM SEG."""

import colorsys
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

Color = tuple[int, int, int]

# These contrast with gray, and the first four are distinguishable under the common color vision deficiencies.
_BASE_COLORS: list[Color] = [
    (60, 170, 255),
    (255, 150, 20),
    (255, 90, 200),
    (250, 245, 70),
    (40, 210, 110),
    (255, 55, 55),
    (165, 120, 255),
    (70, 240, 235),
]
_GOLDEN_ANGLE = 0.381966  # In turns. Its multiples spread evenly over the hue circle.


def get_label_color(value: int) -> Color:
    """Return the 8-bit RGB color of the label ``value``, which is at least 1."""
    if value <= len(_BASE_COLORS):
        return _BASE_COLORS[value - 1]
    red, green, blue = colorsys.hsv_to_rgb(value * _GOLDEN_ANGLE % 1, (0.9, 0.5, 0.7)[value % 3], (1, 0.8)[value % 2])
    return round(255 * red), round(255 * green), round(255 * blue)


def get_label_names(structures: Mapping[str, ArrayLike]) -> dict[int, str]:
    """Map each mask value to the name of its label, or of the smallest region that contains it."""
    largest_first = sorted(structures, key=lambda name: -np.size(structures[name]))
    return {int(value): name for name in largest_first for value in np.ravel(structures[name]) if value}


def get_display_value(name: str, structures: Mapping[str, ArrayLike]) -> int:
    """Return the mask value whose color represents the label or region ``name``."""
    values = (value for value, label_name in get_label_names(structures).items() if label_name == name)
    return min(values, default=int(np.ravel(structures[name]).max()))
