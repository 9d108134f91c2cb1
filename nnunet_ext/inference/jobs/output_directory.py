"""An output directory of ``predict`` or ``measure``: its locks, and replacing files without losing a user's work.

Only a file whose digest nnunet-ext recorded on writing it is ever deleted. Any other file in the way either makes the
call fail before it starts, or is moved to ``previous/N/``.
"""

import itertools
import logging
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from nnunet_ext.formats.digests import compute_bytes_digest, compute_image_file_digest
from nnunet_ext.formats.provenance import METADATA_DIRECTORY, parse_schema
from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.imaging.reading.raster import get_raster_stem
from nnunet_ext.inference.jobs.records import CaseRecord, FileDigests, SharedFiles, read_record
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import (
    create_staging_directory,
    is_hidden_or_system_file,
    read_json,
    replace_file,
    write_json,
)
from nnunet_ext.utils.locks import try_lock

logger = logging.getLogger(__name__)

PROFILES_FILE = "label_profiles"  # in the metadata directory: those of the model, for ``measure`` and ``evaluate``
_LOCK_TIMEOUT_SECONDS = 600


class OutputDirectory:
    """Files are named by their POSIX paths relative to ``path``. Shared files are those without a ``CaseRecord``."""

    def __init__(self, path: Path) -> None:
        self.path, self.metadata = path, path / METADATA_DIRECTORY
        self._shared_digests_file = self.metadata / "shared.digests"

    def get_record_path(self, case_name: str) -> Path:
        return self.metadata / f"{case_name}.json"

    def list_record_paths(self) -> list[Path]:
        """macOS adds ``._`` files on file systems without extended attributes."""
        return sorted(path for path in self.metadata.glob("*.json") if not is_hidden_or_system_file(path.name))

    def read_records(self) -> list[CaseRecord]:
        return list(map(read_record, self.list_record_paths()))

    def compute_digest(self, name: str, directory: Path | None = None) -> str:
        """A mask is identified by its voxels and geometry, and any other file by its bytes."""
        compute = compute_image_file_digest if is_mask_name(name) else compute_bytes_digest
        return compute((directory or self.path) / name)

    def compute_staged_digests(self, staging: Path, known: FileDigests | None = None) -> FileDigests:
        names = [file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()]
        return {name: (known or {}).get(name) or [self.compute_digest(name, staging)] for name in names}

    def is_unmodified(self, name: str, recorded: FileDigests) -> bool:
        """Return whether the existing file ``name`` has content that nnunet-ext wrote."""
        return bool(recorded.get(name)) and self.compute_digest(name) in recorded[name]

    def validate_replaceable(self, names: Iterable[str], recorded: FileDigests) -> None:
        """Raise if one of the files has been edited, or was not written by any release of nnunet-ext."""
        for name in names:
            if (self.path / name).exists() and recorded.get(name) != [] and not self.is_unmodified(name, recorded):
                raise UserError(
                    f"{self.path / name} would be replaced, but nnunet-ext did not write it, or it has been edited "
                    "since. Choose another output directory (-o), or rename that file."
                )

    def move_to_archive(self, names: Iterable[str], recorded: FileDigests) -> None:
        """Move to the archive those of the files whose content is not in ``recorded``."""
        for name in names:
            if (self.path / name).exists() and not self.is_unmodified(name, recorded):
                (target := self._archive / name).parent.mkdir(exist_ok=True)
                replace_file(self.path / name, target)

    def move_staged_files(self, staging: Path, names: Iterable[str]) -> None:
        """Replace the files ``names`` by those in ``staging``, masks last. Delete those that it does not have."""
        for name in sorted(names, key=is_mask_name):
            if (staging / name).exists():
                (self.path / name).parent.mkdir(exist_ok=True)
                replace_file(staging / name, self.path / name)
            else:
                (self.path / name).unlink(missing_ok=True)

    def read_shared_digests(self) -> FileDigests:
        file = self._shared_digests_file
        return parse_schema(read_json(file), SharedFiles, file).files if file.exists() else {}

    def write_shared_digests(self, digests: FileDigests) -> None:
        write_json(self._shared_digests_file, {"files": digests})

    def replace_shared_files(self, staging: Path, obsolete: Iterable[str] = ()) -> None:
        """Install the shared files in ``staging``, and remove the ``obsolete`` ones. Call this under the lock."""
        recorded, staged = self.read_shared_digests(), self.compute_staged_digests(staging)
        names, merged = {*staged, *obsolete}, merge_digests(recorded, staged)
        self.move_to_archive(names, merged)
        self.write_shared_digests(merged)
        self.move_staged_files(staging, names)
        self.write_shared_digests({name: recorded[name] for name in recorded.keys() - names} | staged)

    def create_staging(self) -> AbstractContextManager[Path]:
        return create_staging_directory(self.metadata)

    @contextmanager
    def register_call(self, config_digest: str) -> Iterator[None]:
        """Within this context, admit only calls with the same ``config_digest``, such as the other parts of a job."""
        self.metadata.mkdir(parents=True, exist_ok=True)
        with ExitStack() as exit_stack:
            with self.acquire_lock():
                for other in self.metadata.glob("*.running"):
                    with ExitStack() as probe:
                        has_ended = try_lock(other, probe)
                    if has_ended:
                        other.unlink(missing_ok=True)
                    elif not other.name.startswith(config_digest):
                        raise UserError(
                            f"Another call is writing to {self.path} with another model or other settings. "
                            "Choose another output directory (-o), or wait for it to end."
                        )
                marker = self.metadata / f"{config_digest}-{uuid.uuid4().hex[:8]}.running"
                exit_stack.callback(marker.unlink, missing_ok=True)
                try_lock(marker, exit_stack)
            yield

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other threads and processes while files are renamed or records are updated."""
        with ExitStack() as exit_stack:
            if not try_lock(self.metadata / "lock", exit_stack, _LOCK_TIMEOUT_SECONDS):
                raise UserError(
                    f"Another call has locked {self.path} for {_LOCK_TIMEOUT_SECONDS} s. End it, or choose another "
                    "output directory (-o)."
                )
            yield

    @cached_property
    def _archive(self) -> Path:
        """A new directory for this call, created on first use."""
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (archive := self.path / "previous" / str(number)).mkdir(parents=True)
                break
        logger.warning("Moving files that must not be lost to previous/%d.", number)
        return archive


def is_mask_name(name: str) -> bool:
    return "/" not in name and bool(get_image_stem(name) or get_raster_stem(name))


def merge_digests(first: Mapping[str, list[str]], second: Mapping[str, list[str]]) -> FileDigests:
    return {name: sorted({*first.get(name, ()), *second.get(name, ())}) for name in {**first, **second}}
