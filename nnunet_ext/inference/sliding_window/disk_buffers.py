"""Arrays in temporary files. The files have no name, so even a killed process leaves none behind."""

import math
import tempfile
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

_CHUNK_BYTES = 2**24


class DiskBuffer:
    """An array of zeros in ``temp_directory``. Its pages count as resident memory only while a mapping is alive."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, temp_directory: Path | None) -> None:
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._file = tempfile.TemporaryFile(dir=temp_directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # The zeros are written out: on a full disk, writing to a sparse mapped file would kill the process.
        byte_count = math.prod(shape) * self._dtype.itemsize
        for offset in range(0, byte_count, _CHUNK_BYTES):
            self._file.write(bytes(min(_CHUNK_BYTES, byte_count - offset)))
        self._file.flush()

    def map_array(self) -> np.ndarray:
        """Return a writable mapping, which may outlive this object."""
        return np.memmap(self._file, self._dtype, "r+", shape=self._shape)
