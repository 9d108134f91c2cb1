"""The record of the inputs of a result, and the one comparison of such a record with the current inputs.

Preprocessed data, plans, folds, exports and predictions each have one, so that none is trusted for its name alone.
"""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import read_json, write_json

PROVENANCE_FORMAT = 2
METADATA_DIRECTORY = ".nnunet-ext"

Sources = Mapping[str, Any]
"""JSON values. The keys appear in messages, so they are phrases such as ``"training cases"``."""


@dataclass(frozen=True)
class Provenance:
    """A stored record. A subclass declares the schema of its ``facts``, which is validated on reading.

    Attributes:
        sources: The inputs on which the result depends.
        facts: Metadata, which is not compared.
        result: A digest of the result itself, where another program may replace the result and leave the record.
        format: Format 1 identifies files by ``compute_legacy_digest``, and format 2 by their content.
    """

    sources: dict[str, Any]
    facts: Any = field(default_factory=dict)
    result: str | None = None
    format: int = PROVENANCE_FORMAT

    @classmethod
    def read(cls, file: Path, result: str | None = None) -> Self | None:
        """Return the record in ``file``, or None if it is missing or describes another ``result``."""
        if not file.exists():
            return None
        record = cls.parse(read_json(file), file)
        return None if result and record.result and result != record.result else record

    @classmethod
    def parse(cls, json_data: Any, file: object) -> Self:
        """Validate the output of ``to_json``. ``file`` names its origin in messages."""
        if (version := parse_schema(json_data, _Envelope, file).format) > PROVENANCE_FORMAT:
            raise UserError(
                f"{file} has format {version}, expected at most {PROVENANCE_FORMAT}: a later nnunet-ext wrote it. "
                "Upgrade to use it."
            )
        return parse_schema(json_data, cls, file)

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def write(self, file: Path) -> None:
        write_json(file, self.to_json())

    def replace_digests(self, digests: Mapping[str, str]) -> Self:
        """Return a copy whose ``images`` and ``masks`` have each key of ``digests`` replaced by its value."""

        def replace_values(value: Any) -> Any:
            return list(map(replace_values, value)) if isinstance(value, list) else digests.get(value, value)

        kinds = self.sources.keys() & {"images", "masks"}
        replaced = {kind: {case: replace_values(old) for case, old in self.sources[kind].items()} for kind in kinds}
        return replace(self, sources=self.sources | replaced)

    def find_changes(self, current: Sources) -> list[str]:
        """Describe what differs from ``current``, as in ``["labels (liver: 1 -> 2)", "masks (liver_3, liver_9)"]``.

        What one side does not know is no change. That applies to a source, and to each entry of a source that is a
        dictionary. Numbers may differ by float32 rounding.
        """
        changes = []
        for name, recorded in self.sources.items():
            value = current.get(name, recorded)
            if isinstance(recorded, dict) and isinstance(value, dict):
                keys = [key for key in recorded if key in value and not _are_values_close(recorded[key], value[key])]
                entries = [key + _format_change(recorded[key], value[key], ": {}") for key in keys]
                changes += [f"{name} ({format_truncated_list(entries, 3)})"] if entries else []
            elif not _are_values_close(recorded, value):
                changes.append(name + _format_change(recorded, value, " ({})"))
        return changes


class _Envelope(msgspec.Struct):
    format: int
    sources: dict[str, Any]
    facts: dict[str, Any]


def parse_schema[Schema](json_data: Any, schema: type[Schema], file: object) -> Schema:
    """Convert the content of a file that nnunet-ext wrote to ``schema``. ``file`` names it in messages."""
    try:
        return msgspec.convert(json_data, schema)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is corrupt: {error}. Restore it, or delete it to go on without its checks.") from error


def compute_json_digest(json_data: Any) -> str:
    """Return the digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(json_data, sort_keys=True).encode()).hexdigest()[:16]


def _format_change(recorded: Any, current: Any, template: str) -> str:
    """Show both values, unless they are long or are digests, which tell a user nothing."""
    text = f"{json.dumps(recorded, default=str)} -> {json.dumps(current, default=str)}"
    return "" if len(text) > 80 or re.search('"[0-9a-f]{16}', text) else template.format(text)


def _are_values_close(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_values_close(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_values_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)
    return first == second
