"""Two ways to avoid page faults for a network on a CPU.

glibc maps new pages for every block above 32 MiB, and unmaps them when the block is freed. The kernel then faults in
every feature map 4 KiB at a time, which takes about a third of the network's time. Keeping blocks on the heap is the
faster remedy, and serves prediction and training on small batches. With many blocks alive, the gaps between them can
nearly double the peak, so training on large batches uses huge pages instead.
"""

import ctypes
import os
import platform
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_DEFAULT_MMAP_MAX, _HIGHEST_MMAP_THRESHOLD = 65536, 32 * 2**20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_depth = 0
_owners: weakref.WeakSet[object] = weakref.WeakSet()


def enable_huge_pages() -> None:
    """Enable transparent huge pages on Linux. torch reads the variable only once, at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def retain_heap_memory() -> Iterator[None]:
    """Serve large blocks from the heap, which keeps them for the next call. Does nothing without glibc.

    Afterwards the memory is returned, and the thresholds have the values that glibc sets once a large block is freed.
    """
    global _depth
    if _GLIBC is None:
        yield
        return
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    _GLIBC.mallopt(_M_MMAP_THRESHOLD, _HIGHEST_MMAP_THRESHOLD)  # Any call of mallopt disables its dynamic adjustment.
    _GLIBC.mallopt(_M_MMAP_MAX, 0)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            _GLIBC.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _HIGHEST_MMAP_THRESHOLD)
            _GLIBC.malloc_trim(0)


def retain_heap_memory_for(owner: object) -> None:
    """Apply ``retain_heap_memory`` until ``owner`` is garbage-collected, for an object that an external loop calls."""
    if owner not in _owners:
        _owners.add(owner)
        exit_stack = ExitStack()
        exit_stack.enter_context(retain_heap_memory())
        weakref.finalize(owner, exit_stack.close)
