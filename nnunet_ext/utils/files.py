"""User paths, JSON and CSV files, and atomic writes: an interrupted run leaves nothing that looks complete."""

import csv
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnunet_ext.utils.errors import UserError

MAX_JSON_BYTES = 64 * 2**20
_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds
_BACKUP_PREFIX = ".replaced-"

StrPath = str | os.PathLike[str]


def expand_path(path: StrPath) -> Path:
    """Expand a leading ``~``, which no shell has expanded in a path that a program passes."""
    return Path(os.path.expanduser(path))


def expand_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Apply ``expand_path`` to one path or to several."""
    return [expand_path(paths)] if isinstance(paths, str | os.PathLike) else [expand_path(path) for path in paths]


def check_not_exists(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} already exists. Choose another name (-o), or remove it.")


def is_hidden_or_system_file(name: str) -> bool:
    """Return whether a file or directory name is hidden, or is one that an operating system creates."""
    return name.startswith(".") or name.lower() in {"thumbs.db", "desktop.ini", "__macosx"}


def replace_file(source: Path, target: Path) -> None:
    """Call ``os.replace``, and retry on Windows, where it fails while a virus scanner has either file open."""
    for delay in _RETRY_DELAYS if sys.platform == "win32" else ():
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(delay)
    return os.replace(source, target)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a path of the same name in a hidden directory next to ``target``, and rename it on success.

    Create a file or a directory at that path. A file replaces an existing one.
    """
    with create_staging_directory(target.parent) as directory:
        yield directory / target.name
        replace_file(directory / target.name, target)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in ``parent``, and finally remove it with its remaining content."""
    directory = parent / f".partial-{uuid.uuid4().hex[:8]}"
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def replace_directory(source: Path, target: Path) -> None:
    """Replace ``target`` with ``source``. That takes two renames, and ``recover_directories`` undoes a lone first."""
    backup = target.with_name(_BACKUP_PREFIX + target.name)
    if target.exists():
        shutil.rmtree(backup, ignore_errors=True)
        replace_file(target, backup)
    try:
        replace_file(source, target)
    finally:
        recover_directories(target.parent)
    shutil.rmtree(backup, ignore_errors=True)


def recover_directories(parent: Path) -> None:
    """Restore each directory in ``parent`` whose replacement was interrupted."""
    for backup in parent.glob(f"{_BACKUP_PREFIX}*"):
        if not (target := backup.with_name(backup.name.removeprefix(_BACKUP_PREFIX))).exists():
            with suppress(FileNotFoundError):  # Another process has restored it meanwhile.
                replace_file(backup, target)


def read_json(path: Path) -> Any:
    """Parse a JSON file that a user may have edited."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB. Is it the right file?")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Correct it, and save it as UTF-8.") from error


def write_json(path: Path, json_data: Any) -> None:
    with atomic_write(path) as staging_path:
        staging_path.write_text(json.dumps(json_data, indent=2) + "\n", encoding="utf-8")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a CSV file atomically. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with (
        atomic_write(path) as staging_path,
        staging_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writerow({column: _escape_formula(column) for column in columns})
        writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
