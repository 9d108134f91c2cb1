"""A directory of masks that ``predict`` did not write, with a record of the inputs from which all of them derive."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunet_ext.formats.case_files import list_masks
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.utils.files import atomic_write

_RECORD_FILE = "made_from.json"


def find_derived_masks(directory: Path, sources: dict[str, Any]) -> dict[str, Path]:
    """Return the masks in ``directory`` by case, or none if they derive from other ``sources``."""
    record = Provenance.read(directory / _RECORD_FILE)
    return list_masks(directory) if record and record.sources == sources else {}


@contextmanager
def replace_derived_masks(directory: Path, sources: dict[str, Any]) -> Iterator[Path]:
    """Yield a staging directory for the masks, which replaces ``directory`` on success."""
    with atomic_write(directory) as staging_directory:
        Provenance(sources).write(staging_directory / _RECORD_FILE)
        yield staging_directory
        shutil.rmtree(directory, ignore_errors=True)
