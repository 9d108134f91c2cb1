"""Mapping from the structure names and mask values of a user's cohort to the labels of a dataset."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Self

import numpy as np

from nnunet_ext.imaging.mask_crops import MaskCrop
from nnunet_ext.utils.errors import UserError

BACKGROUND, IGNORE = "background", "ignore"


@dataclass(frozen=True)
class LabelMap:
    """The patterns of each label: values in label maps, ranges such as ``3-7``, and wildcards for structure names.

    Labels are numbered from 1 in this order, and the ignore label follows them. What ``"background"`` matches is
    discarded. For these two, ``*`` matches only what no other pattern does.
    """

    patterns: Mapping[str, Sequence[str]]
    has_implicit_values: bool = False  # A label was specified by its name alone.

    @classmethod
    def parse(cls, specifications: Iterable[str]) -> Self:
        """Parse ``NAME=PATTERN,PATTERN``. A bare ``NAME`` matches the structure of that name, and its own position."""
        patterns: dict[str, list[str]] = {}
        has_implicit_values = False
        for specification in [specifications] if isinstance(specifications, str) else specifications:
            name, equals, text = (part.strip() for part in specification.partition("="))
            name = IGNORE if name.casefold() == IGNORE else name  # nnU-Net would train on "Ignore" as a class.
            items = [item.strip() for item in text.split(",")]
            has_invalid_item = equals and any(not item or _parse_range(item) == range(0) for item in items)
            if name in patterns or not name or name.isdecimal() or has_invalid_item:
                raise UserError(
                    f"Invalid label {specification!r} (--labels). Pass each label once, as in 'liver=1' 'tumor=2,5-7' "
                    "or 'liver=Liver' 'tumor=GTV*'."
                )
            if equals or name == BACKGROUND:
                patterns[name] = items if equals else []
            else:
                patterns[name], has_implicit_values = [name, str(len(patterns.keys() - {BACKGROUND}) + 1)], True
        return cls(patterns, has_implicit_values)

    @cached_property
    def foreground(self) -> dict[str, int]:
        """The value of each label except the background and the ignore label."""
        names = [name for name in self.patterns if name not in (BACKGROUND, IGNORE)]
        return {name: value for value, name in enumerate(names, 1)}

    @cached_property
    def values(self) -> dict[str, int]:
        """The value of each label except the background. nnU-Net requires the ignore label to be the highest."""
        return self.foreground | ({IGNORE: len(self.foreground) + 1} if IGNORE in self.patterns else {})

    @property
    def has_only_values(self) -> bool:
        """Whether no pattern is a structure name."""
        patterns = [item for name, items in self.patterns.items() for item in items if not _is_catch_all(name, item)]
        return bool(patterns) and all(map(_parse_range, patterns))

    def includes_source(self, source: int | str) -> bool:
        """Return whether a value or a structure maps to a label other than the background."""
        return self.find_label(source) in self.values

    def find_label_by_name(self, structure: str) -> str | None:
        """Return the label that has the same name as ``structure``, regardless of its patterns."""
        return next((label for label in self.values if _normalize_name(label) == _normalize_name(structure)), None)

    def find_label(self, source: int | str) -> str | None:
        """Return the label that a value or a structure maps to. The background has the lowest explicit precedence."""
        ranks = {
            (2 if _is_catch_all(name, pattern) else int(name == BACKGROUND), name)
            for name, patterns in self.patterns.items()
            for pattern in patterns
            if _match_pattern(source, pattern)
        }
        labels = sorted(name for rank, name in ranks if rank == min(ranks)[0])
        if len(labels) > 1:
            raise UserError(f"{source!r} matches the labels {' and '.join(labels)}. Assign it to only one (--labels).")
        return labels[0] if labels else None

    def renumber_mask(self, mask: np.ndarray, name: object) -> np.ndarray:
        """Return a user's label map with the dataset's values."""
        if not any(_parse_range(item) or item == "*" for label in self.foreground for item in self.patterns[label]):
            raise UserError(
                f"{name} is a label map, but no label has a value. Add them (--labels), as in liver=Liver,1."
            )
        table = np.zeros(int(mask.max()) + 1, np.min_scalar_type(len(self.values)))
        if any(0 in (_parse_range(item) or ()) for item in self.patterns.get(IGNORE, ())):  # as in scribbles
            table[0] = self.values[IGNORE]
        for value in find_label_values(mask):
            if (label := self.find_label(value)) is None:
                raise UserError(
                    f"{name} contains the value {value}, which maps to no label. Add it to the labels (--labels), as "
                    f"in NAME={value}, or discard it with {BACKGROUND}={value}."
                )
            if label not in self.foreground and self.has_implicit_values and "*" in self.patterns[label]:
                raise UserError(
                    f"{name} contains more values than there are labels, so the order of the labels does not identify "
                    "them. Specify the values of each (--labels), as in liver=5 kidney=2,3."
                )
            table[value] = self.values.get(label, 0)
        return table[mask]

    def merge_structures(self, crops: Iterable[MaskCrop], shape: tuple[int, ...], name: object) -> np.ndarray:
        """Return one label map of all structures. Where labels overlap, the one specified later wins."""
        mask = np.zeros(shape, np.min_scalar_type(len(self.values)))
        crops_by_label: dict[str | None, list[MaskCrop]] = defaultdict(list)
        for crop in crops:
            crops_by_label[self.find_label(crop.name)].append(crop)
        sizes: dict[str, int] = {}
        for label in filter(self.values.__contains__, self.patterns):
            value, overwritten = self.values[label], np.zeros(len(self.values) + 1, int)
            for crop in crops_by_label[label]:
                overwritten += np.bincount(mask[crop.box][crop.mask], minlength=len(overwritten))
                mask[crop.box][crop.mask] = value
            size = int(overwritten.sum() - overwritten[value])
            for previous, previous_size in sizes.items():
                if previous_size < size and overwritten[self.values[previous]] > previous_size / 2:
                    raise UserError(
                        f"In {name}, {label} would overwrite most of {previous}. Where labels overlap the later one "
                        f"wins, so list {label} before {previous} (--labels)."
                    )
            sizes[label] = size
        return mask


def find_label_values(mask: np.ndarray) -> list[int]:
    """Return the positive values in ``mask``, in ascending order."""
    return sorted({int(value) for plane in mask for value in np.flatnonzero(np.bincount(plane[plane > 0]))})


def _is_catch_all(label: str, pattern: str) -> bool:
    return pattern == "*" and label in (BACKGROUND, IGNORE)


def _parse_range(pattern: str) -> range | None:
    """Return the values that ``3`` or ``3-7`` denotes, or None for any other pattern."""
    match = re.fullmatch(r"(\d{1,9})(?: *- *(\d{1,9}))?", pattern)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else None


def _match_pattern(source: int | str, pattern: str) -> bool:
    """Return whether ``pattern`` matches a value or a structure. A structure with a numeric name is also that value."""
    if str(source).isdecimal() and int(source) in (_parse_range(pattern) or ()):
        return True
    if isinstance(source, int):
        return pattern == "*"
    # Only * and ? are wildcards, since names such as "GTV [new]" are common.
    return fnmatchcase(_normalize_name(source), _normalize_name(pattern).replace("[", "[[]"))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.,-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
