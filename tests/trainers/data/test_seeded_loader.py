import sys

import pytest
import torch

from nnunet_ext.trainers.data import seeded_loader
from nnunet_ext.trainers.data.patch_loader import optimize_dataloader
from nnunet_ext.trainers.data.seeded_loader import SeededBatchIterator
from tests.trainers.data.builders import CPU, assert_batches_close, create_training_loader, get_batches


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
@pytest.mark.parametrize("mode", ["augmented in workers", "shared buffers", "buffers too small"])
def test_iterator_yields_equal_batches_after_resuming_with_workers(mode, monkeypatch):
    loader = optimize_dataloader(create_training_loader())
    expected = get_batches(loader, 12)
    if mode != "augmented in workers":
        monkeypatch.setattr(seeded_loader, "_AUGMENTING_DEVICE_TYPES", {"cpu"})
        monkeypatch.setattr(seeded_loader, "_MIN_PREFETCHED_BATCHES", 2)
        monkeypatch.setattr(loader, "estimate_max_batch_bytes", lambda: 2**20 if mode == "shared buffers" else 64)
    iterator = SeededBatchIterator(loader, (1,), range(3, 12), 2, CPU)
    assert len(iterator._dataset.shared_buffers) == (0 if mode == "augmented in workers" else 2)
    actual = [next(iterator), iterator.get_batch(0), *iterator]
    assert_batches_close(actual, [expected[3], expected[0], *expected[4:]], atol=1e-5)


@pytest.mark.parametrize("fault", ["none", "wrong values", "exception", "acceleration disabled"])
def test_iterator_augments_on_device_only_if_it_matches_cpu(fault, monkeypatch, caplog):
    loader, device = optimize_dataloader(create_training_loader()), torch.device("cpu", 0)
    expected, augment_batch = get_batches(loader, 2), loader.augment_batch

    def augment_with_fault(batch, batch_device):
        batch = augment_batch(batch, batch_device)
        if batch_device is device and fault == "exception":
            raise NotImplementedError("no kernel")
        if batch_device is device and fault == "wrong values":
            batch["target"][0] = batch["target"][0].roll(1, -1)
        return batch

    monkeypatch.setattr(loader, "augment_batch", augment_with_fault)
    monkeypatch.setattr(seeded_loader, "_AUGMENTING_DEVICE_TYPES", {"cpu"})
    monkeypatch.setenv("NNUNET_EXT_ACCELERATE", "0" if fault == "acceleration disabled" else "1")
    iterator = SeededBatchIterator(loader, (1,), range(2), 0, device)
    assert iterator._dataset.defers_augmentation == (fault == "none")
    assert ("failed its check" in caplog.text) == (fault in ("wrong values", "exception"))
    assert_batches_close(iterator, expected, atol=0)
