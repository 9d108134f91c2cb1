"""Rendering of the HTML pages, and the lesion summary that they share."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from nnunet_ext import __version__
from nnunet_ext.imaging.lesions import CONNECTIVITY_TEXT, Structures
from nnunet_ext.imaging.overlay import MIN_LESION_MM
from nnunet_ext.imaging.palette import get_display_value, get_label_color
from nnunet_ext.inference.measurement.volumetry import LesionRow, VolumeRow

if TYPE_CHECKING:
    import jinja2

MIN_LESION_PIXELS = 20  # in place of ``MIN_LESION_MM`` for an image without a scale; a circle 5 pixels wide


class LesionSummary(NamedTuple):
    """The lesions of one label that a page lists, and the ``folded_count`` smaller ones with their total size."""

    listed: list[LesionRow]
    folded_count: int
    folded: Mapping[Any, float]


def summarize_lesions(volume: VolumeRow, lesions: Sequence[LesionRow]) -> LesionSummary:
    listed = [row for row in lesions if row["label"] == volume["label"] and is_listed(row)]
    fraction = 1 - sum(row["voxels"] for row in listed) / max(volume["voxels"], 1)
    sizes = {unit: fraction * volume[unit] for unit in ("voxels", "volume_ml", "area_mm2") if unit in volume}
    return LesionSummary(listed, volume.get("lesions", 0) - len(listed), sizes)


def is_listed(lesion: LesionRow) -> bool:
    """A record of an older format has only the equivalent diameter."""
    length = lesion.get("long_axis_mm", lesion.get("diameter_mm"))
    return lesion["voxels"] >= MIN_LESION_PIXELS if length is None else length >= MIN_LESION_MM


def format_color(value: int) -> str:
    return f"#{bytes(get_label_color(value)).hex()}"


def render_template(name: str, structures: Structures, **variables: object) -> bytes:
    colors = {label: format_color(get_display_value(label, structures)) for label in structures}
    page = _create_environment().get_template(name).render(colors=colors, **variables)
    return page.encode(errors="backslashreplace")


@functools.cache
def _create_environment() -> "jinja2.Environment":
    import jinja2  # not needed before the first mask is complete

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {
        "version": __version__,
        "connectivity": CONNECTIVITY_TEXT,
        "min_lesion_mm": MIN_LESION_MM,
        "min_lesion_pixels": MIN_LESION_PIXELS,
        "summarize_lesions": summarize_lesions,
        "quote_name": lambda name: quote(os.fsencode(name)),
    }
    return environment
