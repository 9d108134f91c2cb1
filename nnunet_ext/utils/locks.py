"""File locks between processes, which the operating system releases however a process ends."""

import errno
from contextlib import ExitStack
from pathlib import Path

import filelock


def try_lock(file: Path, exit_stack: ExitStack, timeout: float = 0) -> bool:
    """Lock ``file`` until ``exit_stack`` closes. Return False if it is still locked after ``timeout`` seconds.

    On a file system without locks, as Lustre and NFS may be, this always succeeds: a marker file would survive a kill,
    and block the job when it is requeued.
    """
    try:
        exit_stack.enter_context(filelock.FileLock(file, timeout=timeout, fallback_to_soft=False))
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True
