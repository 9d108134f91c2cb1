"""A per-user cache of content digests, which avoids reading unchanged files again.

An entry is valid while the full path, inode, size, mtime and ctime of each of its files are unchanged. Each entry is a
small file, so that threads and processes need no lock, and it stores only hashes, since a path may name a patient.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from nnunet_ext.utils.paths import get_cache_directory

# A second write within one tick of the file system's clock leaves the timestamps equal.
_FINE_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * 10**9


class DigestCacheEntry:
    """The entry for one ``kind`` of digest of ``files``. Create it before reading them: it records their state."""

    def __init__(self, kind: str, files: Sequence[Path]) -> None:
        key = _hash_value([kind, *map(os.path.realpath, files)])
        statuses = [os.stat(file) for file in files]
        self._file = get_cache_directory() / "digests" / key[:2] / key[2:]
        self._state = _hash_value([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])
        self.is_stable = not any(map(_is_recent, statuses))

    def load(self) -> str | None:
        """Return the stored digest, or None if the entry is missing, truncated or outdated."""
        with suppress(OSError, ValueError):
            digest, state = self._file.read_text(encoding="ascii").split()
            return digest if state == self._state else None
        return None

    def store(self, digest: str) -> None:
        """Store ``digest``. A cache that is not writable only costs time."""
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(f"{digest} {self._state}", encoding="ascii")


def get_cached_digest(kind: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return the ``kind`` of digest of ``files``, and call ``compute`` only if one of them has changed."""
    entry = DigestCacheEntry(kind, files)
    if (digest := entry.load()) is None:
        digest = compute()
        if entry.is_stable:
            entry.store(digest)
    return digest


def store_digest(kind: str, files: Sequence[Path], digest: str) -> None:
    """Store the known digest of ``files`` that the caller has just written."""
    DigestCacheEntry(kind, files).store(digest)


def _is_recent(status: os.stat_result) -> bool:
    tick = _FINE_TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    return any(abs(time.time_ns() - stamp) < tick for stamp in (status.st_mtime_ns, status.st_ctime_ns))


def _hash_value(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())
