"""The duration of a training epoch, data loading and validation batches included, beside that of nnUNetTrainer.

    python measurements/epoch.py DATASET CONFIG [-p PLANS] [-tr TRAINER ...] [--steps N] [--workers N] [-device cpu]

Each trainer runs two epochs on the fold "all", in a process of its own. The first includes compilation, so the second
is compared. As in nnU-Net, an epoch has one validation batch for every five steps.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

BASELINE = "nnUNetTrainer"


def measure_epoch_seconds(trainer_name: str, options: argparse.Namespace) -> list[float]:
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    multiprocessing.set_start_method(options.start_method, force=True)
    device = torch.device(options.device)
    if device.type == "cuda":  # as in nnUNetv2_train
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        trainer = get_trainer_from_args(options.dataset, options.config, "all", trainer_name, options.p, device=device)
        trainer.num_epochs, trainer.disable_checkpointing = 2, True
        trainer.num_iterations_per_epoch = options.steps
        trainer.num_val_iterations_per_epoch = max(1, options.steps // 5)
        trainer.run_training()
    starts, ends = (trainer.logger.get_value(f"epoch_{event}_timestamps", step=None) for event in ("start", "end"))
    return [end - start for start, end in zip(starts, ends, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("config")
    parser.add_argument("-p", default="nnUNetPlans")
    parser.add_argument("-tr", nargs="+", default=[BASELINE, "nnUNetTrainerFast"], help="names without a length")
    parser.add_argument("-device", default="cuda")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--workers", type=int, default=2, help="data workers of each trainer")
    options = parser.parse_args(namespace=argparse.Namespace(start_method=multiprocessing.get_start_method()))
    os.environ |= {"nnUNet_n_proc_DA": str(options.workers)}
    if options.device != "cpu":
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    seconds = {}
    for name in options.tr:
        with (
            tempfile.TemporaryDirectory() as os.environ["nnUNet_results"],
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            first_seconds, seconds[name] = pool.submit(measure_epoch_seconds, name, options).result()
        ratio = f", {seconds[BASELINE] / seconds[name]:.2f}x" if BASELINE in seconds else ""
        print(
            f"{name}, {options.workers} workers: {seconds[name]:.2f} s for {options.steps} steps{ratio} "
            f"(first epoch {first_seconds:.1f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
