"""Guards that keep one run from overwriting the results of another. Imports no torch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import get_model_sources, read_model_sources
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.locks import try_lock

_LOCK_FILE = "training.lock"
# A killed run's data workers inherit its lock until they detect the kill, for which torch polls every five seconds.
LOCK_TIMEOUT_SECONDS = 8.0


@contextmanager
def lock_directory(fold_directory: Path) -> Iterator[None]:
    """Acquire the fold's lock. The operating system releases it however the process ends."""
    with ExitStack() as exit_stack:
        if not try_lock(fold_directory / _LOCK_FILE, exit_stack, LOCK_TIMEOUT_SECONDS):
            raise UserError(f"Another process is training in {fold_directory}. Wait for it, or stop it.")
        yield


def validate_plans_unchanged(
    model_directory: Path,
    plans: dict[str, Any],
    dataset_json: dict[str, Any],
    configuration: str,
    locked_directory: Path | None = None,
) -> None:
    """Reject plans or labels that differ from those of trained or running folds, since each run rewrites both files.

    ``locked_directory`` is the fold whose lock the caller may have acquired itself.
    """
    directories = [path for path in model_directory.glob("fold_*") if path.is_dir()]
    if not any(list_checkpoints(path) or (path != locked_directory and _is_locked(path)) for path in directories):
        return
    current = get_model_sources(plans, configuration, DatasetJson(dataset_json))
    if changes := Provenance(read_model_sources(model_directory)).find_changes(current):
        raise UserError(
            f"The folds in {model_directory} were trained with other plans or labels (changed: {'; '.join(changes)}), "
            "and this run would invalidate them. Restore the plans from that directory, save the new ones under "
            "another name (-overwrite_plans_name), or move that directory."
        )


def _is_locked(fold_directory: Path) -> bool:
    with suppress(PermissionError), ExitStack() as exit_stack:
        return not try_lock(fold_directory / _LOCK_FILE, exit_stack, 0)
    return False
