"""Matches a model's labels to the reference's by name, where the two assign different values."""

import re

import numpy as np
import SimpleITK as sitk

from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.imaging.reading import MAX_LABEL
from nnunet_ext.utils.errors import UserError, format_truncated_list


def build_label_mapping(model: Labels, reference: Labels) -> dict[int, int]:
    """Map each value of ``model`` to that of ``reference``. Empty if all common names have equal values."""
    source, target = _get_values_by_name(model), _get_values_by_name(reference)
    renumbered = [name for name in source if name in target and set(source[name]).isdisjoint(target[name])]
    if not renumbered:
        return {}
    if model.has_regions or reference.has_regions or (source.keys() - target.keys() and target.keys() - source.keys()):
        raise UserError(
            f"{model.file} and {reference.file} assign different values to {format_truncated_list(renumbered)}, and "
            "their other labels cannot be matched by name. Use the same label names or the same values in both."
        )
    return {values[0]: target.get(name, (0,))[0] for name, values in source.items()}


def find_unmatched_names(model: Labels, reference: Labels) -> list[str]:
    """List the values that have a different name on each side, in the form ``"spleen for liver"``."""
    source, target = _get_values_by_name(model), _get_values_by_name(reference)
    unmatched = {values: name for name, values in model.structures.items() if _normalize_name(name) not in target}
    return [
        f"{unmatched[values]} for {name}"
        for name, values in reference.structures.items()
        if values in unmatched and _normalize_name(name) not in source
    ]


def apply_label_mapping(mapping: dict[int, int], mask: sitk.Image) -> sitk.Image:
    table = np.arange(MAX_LABEL + 1, dtype=np.uint16)
    table[list(mapping)] = list(mapping.values())
    return create_image_like(table[sitk.GetArrayViewFromImage(mask)], mask)


def _get_values_by_name(labels: Labels) -> dict[str, tuple[int, ...]]:
    return {_normalize_name(name): values for name, values in labels.structures.items()}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold().replace("tumour", "tumor")
