"""Transfer of a batch's arrays from a data worker to the training device, as one byte buffer.

A worker writes into a slot of memory that it shares with the training process. The pin-memory thread of torch's
``DataLoader`` copies the slot to pinned memory, and a separate CUDA stream uploads that during the previous step.
"""

import functools
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Arguments = Sequence[Any]  # lazy arrays or tensors, and small Python values
_ALIGNMENT = 64
_shared_buffers: "weakref.WeakValueDictionary[int, SharedBuffer]" = weakref.WeakValueDictionary()


class LazyArray(NamedTuple):
    """An array that ``write(out)`` computes directly in the transfer buffer."""

    shape: tuple[int, ...]
    dtype: np.dtype
    write: Callable[[np.ndarray], object]


def stack_lazily(arrays: Sequence[np.ndarray]) -> LazyArray:
    """Return ``np.stack(arrays)`` as a lazy array."""
    return LazyArray((len(arrays), *arrays[0].shape), arrays[0].dtype, lambda out: np.stack(arrays, out=out))


def encode_indices(indices: Sequence[int]) -> slice | LazyArray:
    """Return ascending ``indices`` as a slice if they are consecutive, since slicing a tensor needs no copy."""
    if indices[-1] - indices[0] == len(indices) - 1:
        return slice(indices[0], indices[-1] + 1)
    return LazyArray((len(indices),), np.dtype(np.int64), lambda out: np.copyto(out, indices))


class SharedBuffer:
    """Memory that forked workers share with their parent.

    torch would allocate shared memory for each batch, and fault in each of its pages in both processes.
    """

    def __init__(self, byte_count: int, pin_memory: bool) -> None:
        self.array = np.frombuffer(mmap.mmap(-1, byte_count), np.uint8)  # Pages are allocated when first written.
        self.pin_memory = pin_memory
        _shared_buffers[id(self)] = self


@dataclass(frozen=True)
class _SharedBytes:
    """The first ``byte_count`` bytes of a ``SharedBuffer``. Unpickling in the parent yields a copy, as a tensor."""

    buffer_id: int
    byte_count: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_shared_bytes, (self.buffer_id, self.byte_count)


def _copy_shared_bytes(buffer_id: int, byte_count: int) -> Tensor:
    shared = _shared_buffers[buffer_id]
    copy = torch.empty(byte_count, dtype=torch.uint8, pin_memory=shared.pin_memory)
    np.copyto(copy.numpy(), shared.array[:byte_count])
    return copy


class _Span(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class PackedArguments:
    """Argument lists whose arrays are spans of one ``buffer``."""

    layout: list[Arguments | None]
    buffer: Any  # a uint8 tensor, or ``_SharedBytes`` until it has reached the parent process

    def pin_memory(self) -> "PackedArguments":
        """Return the arguments in pinned memory. torch's ``DataLoader`` calls this."""
        return replace(self, buffer=self.buffer.pin_memory())

    def unpack_arguments(self, device: torch.device) -> list[Arguments | None]:
        """Return the argument lists with tensors on ``device``, which is the CPU or a CUDA device."""
        buffer = _copy_to_cuda(self.buffer, device) if device.type == "cuda" else self.buffer

        def get_value(value: Any) -> Any:
            if not isinstance(value, _Span):
                return value
            return buffer[value.start : value.stop].view(getattr(torch, value.dtype.name)).view(value.shape)

        return [None if arguments is None else [*map(get_value, arguments)] for arguments in self.layout]


def pack_arguments(argument_lists: Sequence[Arguments | None], shared: SharedBuffer | None = None) -> PackedArguments:
    """Write the lazy arrays of ``argument_lists`` into ``shared`` if they fit, and otherwise into a new tensor."""
    writers: list[tuple[_Span, Callable[[np.ndarray], object]]] = []
    byte_count = 0

    def reserve_span(value: Any) -> Any:
        nonlocal byte_count
        if not isinstance(value, LazyArray):
            return value
        span = _Span(byte_count, byte_count + math.prod(value.shape) * value.dtype.itemsize, value.shape, value.dtype)
        byte_count = span.stop + -span.stop % _ALIGNMENT
        writers.append((span, value.write))
        return span

    layout: list[Arguments | None] = [None if row is None else [*map(reserve_span, row)] for row in argument_lists]
    buffer: Any
    if shared is not None and byte_count <= len(shared.array):
        buffer, array = _SharedBytes(id(shared), byte_count), shared.array
    else:
        buffer = torch.empty(byte_count, dtype=torch.uint8)
        array = buffer.numpy()
    for span, write in writers:
        write(array[span.start : span.stop].view(span.dtype).reshape(span.shape))
    return PackedArguments(layout, buffer)


def _copy_to_cuda(buffer: Tensor, device: torch.device) -> Tensor:
    """Copy ``buffer`` on a separate stream, for which the current stream waits. The host does not wait."""
    compute_stream, copy_stream = torch.cuda.current_stream(device), _get_copy_stream(device)
    with torch.cuda.stream(copy_stream):
        uploaded = buffer.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    uploaded.record_stream(compute_stream)
    return uploaded


@functools.cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
