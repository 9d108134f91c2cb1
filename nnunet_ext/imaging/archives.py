"""Traversal of directories and the zip archives in them. Only the members that are read are decompressed."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO

from nnunet_ext.imaging.input_validation import make_corrupt_file_error
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import is_hidden_or_system_file

MAX_NESTING = 3
MAX_MEMBERS = 500_000
MAX_MEMBER_BYTES = 16 * 2**30
# Deflate's compression ratio is at most 1032, and empty masks come close to that. An archive with a higher ratio has
# overlapping members or nested archives of zeros.
MAX_EXPANSION = 1100


@dataclass(frozen=True, order=True)
class FileEntry:
    """A file on disk or, with ``members``, a member of that zip archive or of the archives nested in it. Picklable."""

    file: Path
    members: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        """The path with each archive treated as a directory, as in ``all.zip/masks.zip/liver/image_0``."""
        return self.file.joinpath(*(member.replace("\\", "/") for member in self.members))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def size(self) -> int:
        """The uncompressed size in bytes."""
        return self._get_archive().getinfo(self.members[-1]).file_size if self.members else self.file.stat().st_size

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._get_archive().open(self.members[-1]) if self.members else self.file.open("rb") as stream:
                yield stream
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
            raise make_corrupt_file_error(self) from error

    def read_bytes(self, max_bytes: int = 2**30) -> bytes:
        if self.size > max_bytes:
            raise UserError(f"{self} is larger than the limit of {max_bytes >> 20} MiB. Is it the right file?")
        with self.open() as stream:
            return stream.read(self.size)

    def find_sibling(self, name: str) -> "FileEntry | None":
        """Return the file ``name`` in the same directory, or None if there is none."""
        if not self.members:
            return FileEntry(self.file.with_name(name)) if self.file.with_name(name).is_file() else None
        member = self.members[-1].removesuffix(self.name) + name
        return FileEntry(self.file, (*self.members[:-1], member)) if member in self._get_archive().NameToInfo else None

    def _get_archive(self) -> zipfile.ZipFile:
        return _get_zip_file(FileEntry(self.file, self.members[:-1]))


@contextmanager
def extract_temporarily(entry: FileEntry, *companions: FileEntry) -> Iterator[Path]:
    """Yield a path on disk for ``entry``, with ``companions`` in the same directory. Files are copied only if needed.

    The message of a UserError from the body names the entry instead of the temporary copy.
    """
    if not entry.members and all(other.path.parent == entry.path.parent for other in companions):
        yield entry.file
        return
    with tempfile.TemporaryDirectory() as directory:
        for source in (entry, *companions):
            with source.open() as stream, Path(directory, source.name).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        try:
            yield Path(directory, entry.name)
        except UserError as error:
            raise type(error)(str(error).replace(directory, str(entry.path.parent))) from error


def walk_files(source: Path) -> Iterator[FileEntry]:
    """Yield every file in a directory or zip archive, recursively and in a fixed order, but no hidden or system file.

    Any other ``source`` yields itself. Symbolic links to directories are followed, unless they form a cycle.
    """
    if not source.exists():
        raise UserError(f"{source} does not exist. Check the path.")
    for file in _walk_directory(source, ()):
        yield from _list_members(FileEntry(file)) if _is_zip(file.name) else [FileEntry(file)]


def _walk_directory(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir():
        if path.is_file() or not path.exists():  # A broken link is reported when it is read. A pipe would block.
            yield path
    elif (resolved := path.resolve()) not in ancestors:
        for name in sorted(os.listdir(path)):
            if not is_hidden_or_system_file(name):
                yield from _walk_directory(path / name, (*ancestors, resolved))


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _list_members(outermost: FileEntry) -> list[FileEntry]:
    entries: list[FileEntry] = []
    pending, member_count, remaining_bytes = [outermost], 0, MAX_EXPANSION * outermost.size
    while pending:
        archive = pending.pop()
        if len(archive.members) >= MAX_NESTING:
            raise UserError(f"{archive} exceeds the limit of {MAX_NESTING} nested zip archives. Extract it first.")
        members = _get_zip_file(archive).infolist()
        sizes = [member.file_size for member in members]
        member_count, remaining_bytes = member_count + len(sizes), remaining_bytes - sum(sizes)
        if member_count > MAX_MEMBERS or remaining_bytes < 0 or max(sizes, default=0) > MAX_MEMBER_BYTES:
            raise UserError(
                f"{archive} exceeds the limits for a zip archive: {MAX_MEMBERS:,} files, {MAX_MEMBER_BYTES >> 30} GiB "
                f"per file, a compression ratio of {MAX_EXPANSION}. If you trust it, extract it first."
            )
        for member in members:
            if _is_data_member(member, archive):
                entry = FileEntry(archive.file, (*archive.members, member.filename))
                (pending if _is_zip(member.filename) else entries).append(entry)
    return sorted(entries)


def _is_data_member(member: zipfile.ZipInfo, archive: FileEntry) -> bool:
    """Return False for a directory, hidden file or system file. Raise a UserError for an unsafe or unreadable one."""
    path = PureWindowsPath(member.filename)  # parses both separators, and drive letters
    if path.anchor or ".." in path.parts or PureWindowsPath(path.name).drive:
        raise UserError(f"{archive} contains a path outside its own directory, {member.filename!r}. Do not trust it.")
    if not path.parts or member.filename.endswith(("/", "\\")) or any(map(is_hidden_or_system_file, path.parts)):
        return False
    if member.header_offset < 0:
        raise make_corrupt_file_error(archive)
    if member.flag_bits & 1:
        raise UserError(f"{archive} is protected by a password. Extract it first.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UserError(f"{archive} has compression method {member.compress_type}, expected Deflate. Extract it first.")
    return True


def _get_zip_file(archive: FileEntry) -> zipfile.ZipFile:
    status = archive.file.stat()
    return _open_zip(archive, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid()))


@lru_cache(maxsize=8)
def _open_zip(archive: FileEntry, _cache_key: tuple[int, ...]) -> zipfile.ZipFile:
    """Open an archive. The result is cached, since parsing the index once per member would take quadratic time."""
    try:
        return _NestedZipFile(archive) if archive.members else zipfile.ZipFile(archive.file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise make_corrupt_file_error(archive) from error


class _NestedZipFile(zipfile.ZipFile):
    """An archive in an archive, read from a temporary copy: a seek in compressed data decompresses from the start."""

    def __init__(self, archive: FileEntry) -> None:
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        with archive.open() as stream:
            shutil.copyfileobj(stream, self._copy)
        super().__init__(self._copy)

    def close(self) -> None:
        super().close()
        self._copy.close()
