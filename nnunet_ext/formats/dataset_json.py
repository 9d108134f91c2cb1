"""``dataset.json``: nnU-Net's description of a dataset, with the entries that converters add under ``PLUGIN_KEY``."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from nnunet_ext.formats.case_list import PLUGIN_KEY, CaseList, read_case_list
from nnunet_ext.formats.labels import Labels
from nnunet_ext.formats.provenance import parse_schema
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json

PLUGIN_FORMAT = 1
_SHAREABLE_KEYS = {"channel_names", "modality", "labels", "regions_class_order", "file_ending", "numTraining"}
_SHAREABLE_KEYS |= {"overwrite_image_reader_writer", "licence", "license", "citation", "reference"}


class _PluginEntries(msgspec.Struct):
    lung_mask_channel: int | None = None


@dataclass(frozen=True)
class DatasetJson:
    """Each entry is validated on first use, since evaluation needs only the labels.

    Attributes:
        content: The complete file, as nnU-Net's functions take it.
        file: Its path, or another name for messages.
    """

    content: dict[str, Any]
    file: object = "dataset.json"

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(read_json(file), file)

    def __post_init__(self) -> None:
        if not isinstance(self.content, dict) or not isinstance(self.content.get("labels"), dict):
            raise self._make_entry_error("labels", '{"background": 0, "liver": 1}')

    @cached_property
    def labels(self) -> Labels:
        return Labels.parse(self.content["labels"], self.file)

    @property
    def channels(self) -> list[str]:
        """The channel names without surrounding spaces, in the order of the file, which is nnU-Net's order."""
        return [name.strip() for name in self._channel_names.values()]

    @cached_property
    def _channel_names(self) -> dict[str, str]:
        """The entry ``channel_names``, which early releases of nnU-Net v2 called ``modality``."""
        names = self.content.get("channel_names") or self.content.get("modality")
        if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise self._make_entry_error("channel_names", '{"0": "CT"}')
        return names

    @cached_property
    def file_ending(self) -> str:
        file_ending = self.content.get("file_ending")
        if not isinstance(file_ending, str) or not re.fullmatch(r"(\.\w+)+", file_ending):
            raise self._make_entry_error("file_ending", '".nii.gz"')
        return file_ending

    @property
    def reader(self) -> str | None:
        """The name of the nnU-Net reader that the file requests, if any."""
        name = str(self.content.get("overwrite_image_reader_writer"))
        return None if name == "None" else name

    @property
    def listed_cases(self) -> dict[str, list[str]] | None:
        """Each case's images and then its mask, if the entry ``dataset`` replaces ``imagesTr`` and ``labelsTr``."""
        if "dataset" not in self.content:
            return None
        try:
            cases = {name: [*files["images"], files["label"]] for name, files in self.content["dataset"].items()}
        except (LookupError, TypeError, AttributeError) as error:
            raise self._make_entry_error(
                "dataset", '{"a": {"images": ["a_ct.nii.gz"], "label": "a.nii.gz"}}'
            ) from error
        for name in cases:
            if Path(name).name != name:
                raise UserError(f"{self.file}: the case name {name} cannot be a file name. Correct it.")
        return {name: list(map(str, paths)) for name, paths in cases.items()}

    @property
    def is_converted(self) -> bool:
        """Whether a converter of nnunet-ext wrote the file."""
        return PLUGIN_KEY in self.content

    @cached_property
    def case_list(self) -> CaseList:
        """The case list in the file's directory. It is empty if ``file`` is no path."""
        return read_case_list(self.file.parent) if isinstance(self.file, Path) else CaseList()

    @property
    def patients(self) -> dict[str, str]:
        return self.case_list.patients

    @property
    def same_as(self) -> dict[str, str]:
        return self.case_list.same_as

    @property
    def lung_mask_channel(self) -> int | None:
        entries = self.content.get(PLUGIN_KEY) or {}
        return parse_schema(entries, _PluginEntries, f'"{PLUGIN_KEY}" in {self.file}').lung_mask_channel

    def get_sources(self) -> dict[str, Any]:
        """Return what channels and values mean, for a ``Provenance``. A label may get a new name, but not another's."""
        labels = {name: list(values) for name, values in self.labels.structures.items()}
        outputs = [list(labels.values()), self.content.get("regions_class_order")]
        return {
            "channels": [name.casefold() for name in self.channels],
            "labels": labels,
            "label values": [outputs if self.labels.has_regions else self.labels.values, self.labels.ignore],
        }

    def get_shareable_content(self) -> dict[str, Any]:
        """Return only the entries for prediction and attribution: others may contain case names or paths."""
        content = {key: value for key, value in self.content.items() if key in _SHAREABLE_KEYS}
        if self.lung_mask_channel is not None:
            content[PLUGIN_KEY] = {"format": PLUGIN_FORMAT, "lung_mask_channel": self.lung_mask_channel}
        return content

    def validate_for_training(self) -> None:
        """Reject a file that suffices for evaluation, but on which nnU-Net's training would fail or be wrong."""
        labels, entries = self.labels, self.content["labels"]
        order = self.content.get("regions_class_order")
        indices = [int(key) for key in self._channel_names if key.isdecimal()]
        if indices != sorted(indices):
            reason = (
                f"the channels {indices} must be listed in the order of their numbers, or nnU-Net swaps their names"
            )
        elif entries.get("background") not in (0, "0"):
            reason = '"labels" must start with "background": 0'
        elif labels.values != list(range(len(labels.values))):
            reason = f"the labels are {labels.values}, but must count 0, 1 and so on without a gap"
        elif labels.ignore not in (None, len(labels.values)) or not isinstance(entries.get("ignore", 0), int):
            reason = f"the ignore label is {entries['ignore']!r}, expected the integer {len(labels.values)}"
        elif labels.has_regions and not (isinstance(order, list) and len(order) == len(labels.entries)):
            reason = f'"regions_class_order" is {order}, expected a value for each of the {len(labels.entries)} regions'
        else:
            return
        raise UserError(f"{self.file}: {reason}. Correct it.")

    def _make_entry_error(self, key: str, example: str) -> UserError:
        return UserError(f'{self.file} has no "{key}", or one of the wrong type. Expected a value such as {example}.')
