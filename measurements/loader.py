"""The cost of a training batch with nnU-Net's loader and with nnunet-ext's, on a preprocessed dataset.

    python measurements/loader.py DATASET CONFIG [-p PLANS] [--batches N] [-device cuda] [--profile]

Both loaders get the same random numbers, so their batches are compared too. CPU times are for one thread.
"""

import argparse
import contextlib
import io
import os
import pickle
import tempfile
import time
from collections.abc import Callable

import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ext.acceleration.allocator import retain_heap_memory
from nnunet_ext.trainers.data.patch_loader import PatchLoader, optimize_dataloader
from nnunet_ext.trainers.data.seeded_loader import seed_generators
from nnunet_ext.trainers.data.transfer import SharedBuffer
from nnunet_ext.upstream import get_nnunet_version
from nnunet_ext.upstream.dataloading import create_upstream_loaders

WARMUP_BATCHES = 10  # Caches fill, and nnU-Net's blur times its two algorithms.


def create_upstream_loader(options: argparse.Namespace):
    with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as results:
        os.environ["nnUNet_results"] = results
        trainer = get_trainer_from_args(
            options.dataset, options.config, "all", plans_identifier=options.p, device=torch.device("cpu")
        )
        trainer.batch_size = trainer.configuration_manager.batch_size
        return create_upstream_loaders(trainer.get_dataloaders)[0]


def measure_cpu_milliseconds(produce_batch: Callable[[], object], batch_count: int) -> float:
    seconds = []
    for step in range(WARMUP_BATCHES + batch_count):
        seed_generators(step)
        start = time.process_time()
        produce_batch()
        seconds.append(time.process_time() - start)
    return 1000 * sum(seconds[WARMUP_BATCHES:]) / batch_count


def read_seeded_batch(loader: PatchLoader, step: int) -> dict:
    seed_generators(step)
    return loader.read_batch()


def print_cuda_times(loader: PatchLoader, batch_count: int, device: torch.device, prints_profile: bool) -> None:
    batches = [read_seeded_batch(loader, step) for step in range(batch_count)]
    batches = [batch | {"arguments": batch["arguments"].pin_memory()} for batch in batches]

    def augment_batches() -> float:
        """Return the host's time."""
        seconds = 0.0
        for batch in batches:
            start = time.perf_counter()
            loader.augment_batch(batch, device)
            seconds += time.perf_counter() - start
            torch.cuda.synchronize(device)
        return seconds

    augment_batches()
    torch.cuda.reset_peak_memory_stats(device)
    host_ms = 1000 * augment_batches() / batch_count
    with torch.profiler.profile() as profile:
        augment_batches()
    events = [event for event in profile.events() if event.device_type == torch.profiler.DeviceType.CUDA]
    upload_ms = sum(event.device_time for event in events if "HtoD" in event.name) / 1000 / batch_count
    kernel_ms = sum(event.device_time for event in events) / 1000 / batch_count - upload_ms
    print(
        f"On {torch.cuda.get_device_name(device)}: upload {upload_ms:.2f} ms, {len(events) / batch_count:.0f} kernels "
        f"in {kernel_ms:.2f} ms, host {host_ms:.2f} ms, peak {torch.cuda.max_memory_allocated(device) / 1e6:.0f} MB"
    )
    if prints_profile:
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=15, max_name_column_width=40))


def print_differences(upstream, loader: PatchLoader, batch_count: int, device: torch.device) -> None:
    max_error, mismatch_count, label_count = 0.0, 0, 0
    for step in range(batch_count):
        actual = loader.augment_batch(read_seeded_batch(loader, step), device)
        seed_generators(step)
        expected = upstream.generate_train_batch()
        max_error = max(max_error, (actual["data"].cpu() - expected["data"]).abs().max().item())
        mismatch_count += (actual["target"][0].cpu() != expected["target"][0]).sum().item()
        label_count += expected["target"][0].numel()
    print(
        f"In {batch_count} batches of {list(expected['data'].shape)}, images differ by at most {max_error:.1e}, and "
        f"{mismatch_count} of {label_count:,} labels differ."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("config")
    parser.add_argument("-p", default="nnUNetPlans")
    parser.add_argument("-device", type=torch.device, default="cpu")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--profile", action="store_true", help="print the slowest CUDA operators")
    options = parser.parse_args()
    torch.set_num_threads(1)
    upstream = create_upstream_loader(options)
    loader = optimize_dataloader(upstream)
    shared_buffer = SharedBuffer(loader.estimate_max_batch_bytes(), pin_memory=False)

    upstream_ms = measure_cpu_milliseconds(upstream.generate_train_batch, options.batches)
    print(f"CPU time of a batch in nnU-Net {get_nnunet_version()}: {upstream_ms:.1f} ms")
    with retain_heap_memory():  # as in the data workers
        for title, produce_batch in {
            "a worker for a GPU": lambda: pickle.dumps(loader.read_batch(shared_buffer)),
            "with the training process's copy": lambda: pickle.loads(pickle.dumps(loader.read_batch(shared_buffer))),
            "augmented on the CPU": loader.generate_train_batch,
        }.items():
            milliseconds = measure_cpu_milliseconds(produce_batch, options.batches)
            print(f"  nnunet-ext, {title}: {milliseconds:.1f} ms, {upstream_ms / milliseconds:.1f}x", flush=True)
    if options.device.type == "cuda":
        print_cuda_times(loader, options.batches, options.device, options.profile)
    print_differences(upstream, loader, max(1, options.batches // 4), options.device)


if __name__ == "__main__":
    main()
