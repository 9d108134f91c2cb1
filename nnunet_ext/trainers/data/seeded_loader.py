"""Reproducible batches: the batch of a step depends only on the seed and the step."""

import logging
import math
import os
import random
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from nnunet_ext.acceleration.allocator import retain_heap_memory_for
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.trainers.data.patch_loader import PatchLoader
from nnunet_ext.trainers.data.transfer import SharedBuffer
from nnunet_ext.upstream.dataloading import WORKER_COUNT_ENV_VAR, get_upstream_worker_count
from nnunet_ext.utils.cpu_count import get_cpu_count

Batch = dict[str, Any]
# Python's default would pickle the loader, which fails for a transform in a user's trainer file: nnU-Net unloads that
# module. Each worker would also import torch again. Forking is safe only on Linux.
_START_METHOD = "fork" if sys.platform == "linux" else None
# On other devices the workers also augment, concurrently with the step.
_AUGMENTING_DEVICE_TYPES = {"cuda"}
_MIN_PREFETCHED_BATCHES = 8  # A rotated sample takes several times as long to read as the others.
_CHECKED_SAMPLES = 8
# A GPU's rounding can resolve a near tie between labels differently, and a mask for normalization follows the labels.
_VALUE_TOLERANCE, _MAX_MISMATCH_FRACTION = 0.02, 1e-3

logger = logging.getLogger(__name__)


def seed_generators(*key: int) -> None:
    """Seed Python, NumPy and torch, on the CPU and on any GPU, from the integers in ``key``."""
    seed = _seed_host_generators(key)
    # torch.manual_seed takes about a millisecond, to record a traceback for each device type that is not in use.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def _seed_host_generators(key: Sequence[int]) -> int:
    """Seed the generators that nnU-Net's sampling and augmentation use, and return torch's seed."""
    state = np.random.SeedSequence(key).generate_state(4)
    random.seed(int(state[0]))
    np.random.seed(state[1:3])
    torch.default_generator.manual_seed(int(state[3]))
    return int(state[3])


class _SeededBatches(Dataset[Batch]):
    """Its indices are (position in the sequence of steps, step)."""

    def __init__(self, loader: Any, key: tuple[int, ...], defers_augmentation: bool) -> None:
        self.loader, self.key, self.defers_augmentation = loader, key, defers_augmentation
        self.shared_buffers: list[SharedBuffer] = []

    def __getitem__(self, index: tuple[int, int]) -> Batch:
        position, step = index
        is_worker = get_worker_info() is not None
        if is_worker and isinstance(self.loader, PatchLoader):  # Page faults would take a fifth of a worker's time.
            retain_heap_memory_for(self)
        _seed_host_generators((*self.key, step))
        if not self.defers_augmentation:
            return self.loader.generate_train_batch()
        buffers = self.shared_buffers if is_worker else []
        return self.loader.read_batch(buffers[position % len(buffers)] if buffers else None)


class SeededBatchIterator(Iterator[Batch]):
    """Yields the batches of ``steps``, in order.

    Args:
        loader: A ``PatchLoader``, whose batches are augmented on a CUDA ``device`` and are returned there, or a loader
            of nnU-Net's, whose batches are returned on the CPU.
        key: Seeds each batch, together with its step.
        steps: The steps whose batches to yield.
        worker_count: The number of worker processes. With 0, this process reads the batches.
        device: The training device.
    """

    def __init__(
        self, loader: Any, key: tuple[int, ...], steps: Iterable[int], worker_count: int, device: torch.device
    ) -> None:
        self._device = device
        self._batches: Iterator[Batch] | None = None
        defers_augmentation = isinstance(loader, PatchLoader) and _can_augment_on_device(loader, device)
        self._dataset = _SeededBatches(loader, key, defers_augmentation)
        pin_memory, prefetch_factor = device.type == "cuda", None
        if defers_augmentation and worker_count and _START_METHOD == "fork":
            # torch requests a further batch only once it has received one, so a buffer is free when its turn recurs.
            prefetch_factor = math.ceil(_MIN_PREFETCHED_BATCHES / worker_count)
            byte_count, buffer_count = loader.estimate_max_batch_bytes(), prefetch_factor * worker_count
            self._dataset.shared_buffers = [SharedBuffer(byte_count, pin_memory) for _ in range(buffer_count)]
        self._loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=enumerate(steps),
            num_workers=worker_count,
            multiprocessing_context=_START_METHOD if worker_count else None,
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            worker_init_fn=_set_worker_signal_handlers,
            generator=torch.Generator(),
        )

    def start(self) -> Iterator[Batch]:
        """Start the workers, and wait for one batch from each, which shows that it has set its signal handlers."""
        if self._batches is None:
            remaining = iter(self._loader)
            first = iter(list(islice(remaining, self._loader.num_workers)))  # An exhausted iterator frees its list.
            self._batches = chain(first, remaining)
        return self._batches

    def __next__(self) -> Batch:
        return self._complete_batch(next(self.start()))

    def get_batch(self, step: int) -> Batch:
        """Return the batch of any ``step``, read in this process."""
        return self._complete_batch(self._dataset[0, step])

    def close(self) -> None:
        """Stop the workers. torch does so when their iterator is released."""
        self._batches = iter(())

    def _complete_batch(self, batch: Batch) -> Batch:
        return self._dataset.loader.augment_batch(batch, self._device) if self._dataset.defers_augmentation else batch


def _can_augment_on_device(loader: PatchLoader, device: torch.device) -> bool:
    """Return whether acceleration is enabled on ``device``, and a few batches are the same there as on the CPU."""
    if device.type not in _AUGMENTING_DEVICE_TYPES or not AccelerationConfig.resolve(device, training=True).accelerate:
        return False
    try:
        for index in range(math.ceil(_CHECKED_SAMPLES / loader.batch_size)):
            _seed_host_generators([index])
            actual = loader.augment_batch(loader.read_batch(), device)
            _seed_host_generators([index])
            _validate_batch(actual, loader.generate_train_batch())
    except Exception as error:  # If the device is not the cause, the workers raise the error again.
        logger.warning("Augmentation on %s failed its check, so the data workers augment instead: %s", device, error)
        return False
    return True


def _validate_batch(actual: Batch, expected: Batch) -> None:
    values = _flatten_batch(actual), _flatten_batch(expected)
    is_close = torch.isclose(*values, rtol=_VALUE_TOLERANCE, atol=_VALUE_TOLERANCE, equal_nan=True)
    if (fraction := 1 - is_close.count_nonzero().item() / len(is_close)) > _MAX_MISMATCH_FRACTION:
        raise ValueError(f"{fraction:.2%} of the values differ, expected at most {_MAX_MISMATCH_FRACTION:.2%}")


def _flatten_batch(batch: Batch) -> torch.Tensor:
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    return torch.cat([tensor.cpu().float().flatten() for tensor in (batch["data"], *targets)])


def _set_worker_signal_handlers(_: int) -> None:
    """A scheduler signals every process of a job. If that killed a worker, torch would raise before the checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)


def get_worker_count(device: torch.device, ranks: int) -> int:
    """Return the number of data workers for each of ``ranks`` processes, unless ``nnUNet_n_proc_DA`` sets it.

    The ranks of a host divide its available cores, up to nnU-Net's number. On a CPU the network keeps most cores.
    """
    if WORKER_COUNT_ENV_VAR in os.environ:
        return get_upstream_worker_count()
    if device.type == "cpu":
        return min(get_upstream_worker_count(), torch.get_num_threads() // 8)
    local_rank_count = min(ranks, max(1, torch.cuda.device_count()))
    return min(get_upstream_worker_count(), max(1, get_cpu_count() // local_rank_count))
