"""Runs all checks, and prints them as text for a bug report."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from nnunet_ext.acceleration.config import ACCELERATE_ENV_VAR
from nnunet_ext.acceleration.devices import select_device
from nnunet_ext.doctor.installation import check_installation
from nnunet_ext.doctor.trainer_timing import Timing, TimingConfig, time_trainer
from nnunet_ext.formats.plans import resolve_configuration
from nnunet_ext.preprocessing.topology import replace_patch_size
from nnunet_ext.trainers.model_summary import read_preprocessed_plans
from nnunet_ext.trainers.name_parser import MAIN_TRAINERS, PREFIX
from nnunet_ext.trainers.reference_plans import LIVER_DATASET, create_liver_plans
from nnunet_ext.trainers.registry import find_trainer
from nnunet_ext.utils.errors import UserError

_CPU_PATCH_SIZES = {2: (128, 128), 3: (64, 64, 64)}  # The liver plan's own would take a CPU half an hour.
_HIPPOCAMPUS_PATCH_SIZE, _HIPPOCAMPUS_BATCH_SIZE = (40, 56, 40), 9  # nnU-Net's plan for that dataset
_VALIDATION_FRACTION = 50 / 250 / 3  # 50 batches for 250 steps, each with a third of a step's work
_FAST_TRAINER = f"{PREFIX}Fast"


@dataclass(frozen=True)
class Diagnosis:
    """The result of ``run_doctor``.

    Attributes:
        timings: The measurements of each trainer that ran on the requested plans, with nnU-Net's first.
        problems: One message for each problem. It is empty if the machine works correctly.
    """

    timings: dict[str, Timing]
    problems: list[str]


def run_doctor(
    dataset: int | str | None = None,
    configuration: str = "3d_fullres",
    plans: str = "nnUNetPlans",
    *,
    trainers: Sequence[str] = MAIN_TRAINERS,
    patch: Sequence[int] | None = None,
    device: str | None = None,
) -> Diagnosis:
    """Check the installation, time nnU-Net and each trainer for a few steps, and print a report.

    Each trainer runs in a new process, so a script must call this under ``if __name__ == "__main__"``.

    Args:
        dataset: A preprocessed dataset, whose loader is timed too. None uses random data on the plans for LiTS, and
            on CUDA also times ``Fast`` on the 2D plan and on Hippocampus's.
        configuration: The configuration of the plans.
        plans: The name of the plans of ``dataset``.
        trainers: The names of the trainers to compare with ``nnUNetTrainer``.
        patch: The patch size. None uses that of the plans, or a smaller one on a CPU without ``dataset``.
        device: ``"cuda"``, ``"mps"`` or ``"cpu"``. None selects the first that is available.

    Returns:
        The timings and the problems that were found.

    Raises:
        UserError: A trainer, the dataset, the configuration or the device does not exist, or ``patch`` does not fit.
    """
    selected_device = select_device(device)
    for trainer in trainers:
        find_trainer(trainer)
    if dataset is not None:
        plans_data, dataset_json = read_preprocessed_plans(dataset, configuration, plans)
    elif configuration in ("2d", "3d_fullres"):
        plans_data, dataset_json = create_liver_plans(), LIVER_DATASET
    else:
        raise UserError(f"configuration (-c) is {configuration!r}, expected 2d or 3d_fullres without a dataset (-d).")
    config = TimingConfig(PREFIX, plans_data, configuration, dataset_json, selected_device.type, dataset is not None)
    axis_count = len(_get_settings(config)["patch_size"])
    if patch and len(patch) != axis_count:
        raise UserError(f"patch (--patch) is {list(patch)}, expected {axis_count} lengths for {configuration}.")
    if dataset is None and selected_device.type != "cuda":
        patch = patch or _CPU_PATCH_SIZES[axis_count]

    problems = []
    for check in check_installation(selected_device):
        print(f"{check.topic:20} {'' if check.passed else 'PROBLEM: '}{check.text}", flush=True)
        problems += [] if check.passed else [f"{check.topic}: {check.text}"]
    timings = _compare_trainers(_replace_settings(config, patch) if patch else config, trainers, problems)
    if (dataset, configuration, patch) == (None, "3d_fullres", None) and _FAST_TRAINER in trainers:
        for other_config in list_other_reference_configs(config):
            _compare_trainers(other_config, [_FAST_TRAINER], problems)
    print(f"\nProblems found: {len(problems)}." if problems else "\nNo problem found.")
    return Diagnosis(timings, problems)


def list_other_reference_configs(config: TimingConfig) -> list[TimingConfig]:
    """Return the 2D liver plan, and Hippocampus's, whose steps are limited by kernel launches."""
    hippocampus = _replace_settings(
        config, _HIPPOCAMPUS_PATCH_SIZE, batch_size=_HIPPOCAMPUS_BATCH_SIZE, batch_dice=False
    )
    return [replace(config, configuration="2d"), hippocampus]


def _get_settings(config: TimingConfig) -> dict[str, Any]:
    return resolve_configuration(config.plans, config.configuration)


def _replace_settings(config: TimingConfig, patch_size: Sequence[int], **changes: Any) -> TimingConfig:
    settings = replace_patch_size(_get_settings(config), patch_size) | changes
    configurations = config.plans["configurations"] | {config.configuration: settings}
    return replace(config, plans=config.plans | {"configurations": configurations})


def _compare_trainers(config: TimingConfig, trainers: Sequence[str], problems: list[str]) -> dict[str, Timing]:
    """Print one table, and append to ``problems``."""
    settings, timings = _get_settings(config), {}
    print(f"\nBatches of {settings['batch_size']}, patches of {' x '.join(map(str, settings['patch_size']))}:")
    for trainer in dict.fromkeys([PREFIX, *trainers]):
        print(trainer, flush=True)
        try:
            timings[trainer] = timing = _time_in_new_process(replace(config, trainer=trainer))
        except torch.OutOfMemoryError:
            print("  exceeds this GPU's memory. `nnunet-ext preprocess --for` creates plans that fit.")
            continue
        except Exception as error:  # The report must name whatever stops a training.
            problem = f"failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        else:
            for line in _describe_timing(timing, timings.get(PREFIX) if trainer != PREFIX else None, config.device):
                print(f"  {line}", flush=True)
            if not timing.mismatch:
                continue
            problem = f"computes incorrectly: {timing.mismatch}. Set {ACCELERATE_ENV_VAR}=0, and report it."
        problems.append(f"{trainer} {problem}")
        print(f"  PROBLEM: {problems[-1]}", flush=True)
    return timings


def _time_in_new_process(config: TimingConfig) -> Timing:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(time_trainer, config).result()


def _describe_timing(timing: Timing, baseline: Timing | None, device_type: str) -> Iterator[str]:
    def format_seconds(field: str) -> str:
        ratio = f" ({getattr(baseline, field) / getattr(timing, field):.2f}x nnU-Net's speed)" if baseline else ""
        return f"{getattr(timing, field):.3g} s{ratio}"

    fraction = f" ({timing.peak_bytes / baseline.peak_bytes:.2f} of nnU-Net's)" if baseline else ""
    yield f"step {format_seconds('step_seconds')}, memory {timing.peak_bytes / 2**30:.1f} GB{fraction}"
    yield f"tile {format_seconds('tile_seconds')}"
    if timing.verdict:
        yield timing.verdict
    if timing.loader_step_seconds is not None:
        wait_fraction = max(0.0, 1 - timing.step_seconds / timing.loader_step_seconds)
        needs_workers = wait_fraction >= 0.1 and device_type != "cpu"
        hint = "; more cores or workers (nnUNet_n_proc_DA) may help" if needs_workers else ""
        yield f"step with the loader {format_seconds('loader_step_seconds')}: {wait_fraction:.0%} is data loading{hint}"
        hours = timing.step_count * timing.loader_step_seconds * (1 + _VALIDATION_FRACTION) / 3600
        yield f"a fold of {timing.step_count:,} steps would take about {hours:,.1f} hours"
