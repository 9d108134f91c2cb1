"""The files of a dataset in nnU-Net's raw format."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_ext.formats.case_names import format_channel_stem, normalize_case_name, split_channel
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_image_file_digest, compute_legacy_digest, compute_mask_file_digest
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.reading import count_channels, get_image_stem
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import is_hidden_or_system_file
from nnunet_ext.utils.parallel import map_cases, resolve_thread_count

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RawCase:
    name: str
    images: Sequence[Path]
    mask: Path


class RawDatasetIndex:
    """The training cases in ``directory``, of which ``map_cases`` processes ``thread_count`` at a time."""

    def __init__(self, directory: Path, thread_count: int | None = None):
        self.directory, self.thread_count = directory, resolve_thread_count(thread_count)
        file = directory / "dataset.json"
        if not file.is_file():
            raise UserError(
                f"{directory} has no dataset.json. Write one, or create the dataset with nnunet-ext convert."
            )
        self.dataset_json = DatasetJson.read(file)
        self.dataset_json.validate_for_training()
        self.labels, self.channels = self.dataset_json.labels, self.dataset_json.channels
        self.file_ending = extension = self.dataset_json.file_ending
        listed = self.dataset_json.listed_cases
        self.cases = self._find_cases("Tr") if listed is None else [self._resolve_case(*c) for c in listed.items()]
        if not self.cases:
            raise UserError(f"{directory} has no case. Add imagesTr/CASE_0000{extension} and labelsTr/CASE{extension}.")
        self._validate_files_exist(self.cases)
        if (declared_count := self.dataset_json.content.get("numTraining")) != len(self.cases):
            logger.warning("numTraining in %s is %s, but there are %d cases.", file, declared_count, len(self.cases))
            self.dataset_json.content["numTraining"] = len(self.cases)

    def list_test_cases(self) -> list[RawCase]:
        """Return the cases of ``imagesTs`` that have a mask in ``labelsTs``."""
        cases = [case for case in self._find_cases("Ts") if case.mask.is_file()]
        self._validate_files_exist(cases)
        return cases

    def map_cases[Result](self, function: Callable[[RawCase], Result], description: str) -> dict[str, Result]:
        """Return the result of ``function`` by normalized case name. One error at the end names every invalid case."""

        def process_case(case: RawCase) -> tuple[str, Result]:
            try:
                return normalize_case_name(case.name), function(case)
            except UserError as error:
                raise UserError(f"{case.name}: {error}") from error

        return dict(map_cases(process_case, self.cases, description, self.thread_count))

    @cached_property
    def sources(self) -> dict[str, Any]:
        """The cases, the digests of their content and the meaning of their values, for a ``Provenance``."""

        def compute_digests(case: RawCase) -> tuple[list[str], str]:
            return list(map(compute_image_file_digest, case.images)), compute_mask_file_digest(case.mask)

        digests = self.map_cases(compute_digests, "Checking cases")
        images, masks = ({case: pair[index] for case, pair in digests.items()} for index in range(2))
        return {"cases": sorted(masks), "images": images, "masks": masks, **self.dataset_json.get_sources()}

    @cached_property
    def legacy_digests(self) -> dict[str, str]:
        """The content digest of each file, by the digest that records of format 1 store for it."""
        digests: dict[str, str] = {}
        for case in self.cases:
            images, mask = (self.sources[kind][normalize_case_name(case.name)] for kind in ("images", "masks"))
            digests.update(zip(map(compute_legacy_digest, (*case.images, case.mask)), (*images, mask), strict=True))
        return digests

    def _validate_files_exist(self, cases: Sequence[RawCase]) -> None:
        if missing := [path for case in cases for path in (*case.images, case.mask) if not path.is_file()]:
            raise UserError(
                f"{len(missing)} files are missing, such as {format_truncated_list(missing)}. Each case needs a mask "
                f"and the {len(self.channels)} channel(s) of dataset.json. Add them, or remove the case."
            )

    def _find_cases(self, subset: str) -> list[RawCase]:
        image_directory, mask_directory = self.directory / f"images{subset}", self.directory / f"labels{subset}"
        images: dict[str, dict[int, Path]] = {}
        for stem, path in self._list_files(image_directory).items():
            name, channel = split_channel(stem)
            if channel is None or channel >= len(self.channels):
                raise UserError(
                    f"{path} is not one of the {len(self.channels)} channel(s) of dataset.json. "
                    f"Name a case's first channel CASE_0000{self.file_ending}, its second CASE_0001{self.file_ending}."
                )
            images.setdefault(name, {})[channel] = path
        masks = self._list_files(mask_directory)
        if unused := sorted(masks.keys() - images.keys()):
            logger.warning("%d masks in %s have no image, such as %s.", len(unused), mask_directory, unused[0])

        def list_channel_files(name: str, paths: dict[int, Path]) -> list[Path]:
            """A color, vector or 4D file has several channels. Their number is validated when it is read."""
            is_complete = len(paths) == len(self.channels) or any(map(_may_have_several_channels, paths.values()))
            indices = range(max(paths) + 1 if is_complete else len(self.channels))
            return [
                paths.get(n) or image_directory / (format_channel_stem(name, n) + self.file_ending) for n in indices
            ]

        return [
            RawCase(name, list_channel_files(name, paths), masks.get(name, mask_directory / (name + self.file_ending)))
            for name, paths in sorted(images.items())
        ]

    def _list_files(self, directory: Path) -> dict[str, Path]:
        """Return the files with the dataset's extension by their stem."""
        return {
            path.name[: -len(self.file_ending)]: path
            for path in directory.glob("*")
            if path.name.lower().endswith(self.file_ending.lower()) and not is_hidden_or_system_file(path.name)
        }

    def _resolve_case(self, name: str, paths: list[str]) -> RawCase:
        *images, mask = (self.directory / os.path.expandvars(path) for path in paths)
        return RawCase(name, images, mask)


def _may_have_several_channels(path: Path) -> bool:
    return not get_image_stem(path.name) or count_channels(FileEntry(path)) > 1
