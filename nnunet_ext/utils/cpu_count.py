"""The number of CPU cores that this process may use. Imports no torch."""

import functools
import os


def get_thread_limit() -> int:
    """Return ``get_cpu_count``, limited by ``OMP_NUM_THREADS``, which applies to the threads of one process."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(get_cpu_count(), int(requested)) if requested.isdecimal() and int(requested) else get_cpu_count()


@functools.cache
def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and a container's quota allow."""
    import joblib

    return joblib.cpu_count()
