"""The labels and regions of a ``dataset.json``, by the rules of nnU-Net's ``LabelManager``, which imports torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from nnunet_ext.utils.errors import UserError

Label = int | tuple[int, ...]
"""A value, or the values that make up a region."""


@dataclass(frozen=True)
class Labels:
    """``entries`` maps names to labels, without the background and ``ignore``. ``file`` is for messages."""

    file: object
    entries: dict[str, Label]
    ignore: int | None = None

    @classmethod
    def parse(cls, labels: dict[str, object], file: object) -> Self:
        """Parse the entry ``"labels"`` of ``file``."""
        entries = {name: _parse_label(name, entry, file) for name, entry in labels.items()}
        ignore = entries.pop("ignore", None)
        if isinstance(ignore, tuple):
            raise UserError(f'{file}: the label "ignore" is {list(ignore)}, expected one integer.')
        foreground = {name: label for name, label in entries.items() if any(get_label_values(label))}
        if not foreground:
            raise UserError(f'{file} has no label but the background. Add one under "labels".')
        return cls(file, foreground, ignore)

    @cached_property
    def structures(self) -> dict[str, tuple[int, ...]]:
        """The values that make up each label or region, by name."""
        return {name: tuple(sorted(set(get_label_values(label)))) for name, label in self.entries.items()}

    @property
    def has_regions(self) -> bool:
        return any(len(get_label_values(label)) > 1 for label in self.entries.values())

    @cached_property
    def values(self) -> list[int]:
        """The values that a prediction may contain, from the background's 0 upwards."""
        return sorted({0}.union(*self.structures.values()))

    @cached_property
    def names(self) -> dict[str, str]:
        """The names by the key that results use: a label's value as text or, where there are regions, its name."""
        by_name = self.has_regions
        return {name if by_name else str(values[0]): name for name, values in self.structures.items()}

    @cached_property
    def regions(self) -> dict[str, tuple[int, ...]]:
        """The values of each label or region, by the key of ``names``."""
        return {key: self.structures[name] for key, name in self.names.items()}


def get_label_values(label: Label) -> tuple[int, ...]:
    return label if isinstance(label, tuple) else (label,)


def _parse_label(name: str, entry: object, file: object) -> Label:
    """Parse a value or a region. nnU-Net accepts 1, 1.0 and "1" as a value, but fails on "1.0"."""
    items = entry if isinstance(entry, list) else [entry]
    texts = [item.strip() if isinstance(item, str) else str(item).removesuffix(".0") for item in items]
    if not texts or not all(text.isdecimal() and len(text) < 10 for text in texts):
        raise UserError(
            f'{file}: the label {name!r} is {entry!r}. "labels" maps names to values: a name to an integer, or '
            'to a list of integers for a region, as in "liver": 1.'
        )
    return tuple(map(int, texts)) if isinstance(entry, list) else int(texts[0])
