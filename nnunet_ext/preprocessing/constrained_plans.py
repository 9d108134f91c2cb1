"""Plans that satisfy a ``Budget`` and name only nnU-Net's components."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.plans import Plans
from nnunet_ext.preprocessing.topology import Configuration, find_smaller_patch, replace_patch_size, replace_width
from nnunet_ext.utils.errors import UserError

_MIN_BATCH_SIZE = 2  # nnU-Net's


def create_constrained_plans(
    plans: Plans, name: str, budget: Budget, configurations: Sequence[str], dataset_json: dict[str, Any]
) -> Plans:
    """Return ``plans`` under ``name``, with ``configurations`` resized. Each gets its own data directory."""
    result: Plans = plans | {"plans_name": name, "configurations": {}}
    for key in configurations:
        configuration = plans["configurations"][key]
        if "inherits_from" not in configuration:  # The second stage of a cascade follows 3d_fullres.
            configuration = _resize_configuration(configuration, key, budget) | {"data_identifier": f"{name}_{key}"}
            if budget.trainer:
                estimate_gigabytes = functools.partial(_estimate_gigabytes, budget.trainer, result, dataset_json)
                configuration = _fit_to_memory(configuration, budget, estimate_gigabytes)
        if configuration.get("next_stage") not in configurations:
            configuration.pop("next_stage", None)
        result["configurations"][key] = configuration
    return result


def _resize_configuration(configuration: Configuration, key: str, budget: Budget) -> Configuration:
    if budget.patch:
        if len(budget.patch) != (axis_count := len(configuration["patch_size"])):
            raise UserError(f"patch (--patch) has {len(budget.patch)} sizes, but {key} has {axis_count} axes.")
        configuration = replace_patch_size(configuration, budget.patch)
    if budget.width:
        configuration = replace_width(configuration, budget.width)
    return configuration | {"batch_size": budget.batch or configuration["batch_size"]}


def _fit_to_memory(
    configuration: Configuration, budget: Budget, estimate_gigabytes: Callable[[Configuration], float]
) -> Configuration:
    """Return the largest configuration that fits. It must keep a requested patch size or batch size."""
    assert budget.gigabytes
    candidates = list(_iterate_smaller_configurations(configuration, keep_batch=budget.batch is not None))
    index = bisect.bisect_left(candidates, -budget.gigabytes, key=lambda candidate: -estimate_gigabytes(candidate))
    if index == len(candidates):
        minimum = math.ceil(10 * estimate_gigabytes(candidates[-1])) / 10
        raise UserError(
            f"{budget.trainer} needs {minimum:g} GB even on the smallest patch. Give -gpu_memory_target "
            f"{minimum:g}, or a lower --width or --batch."
        )
    fitting = candidates[index]
    if budget.patch and fitting["patch_size"] != list(budget.patch):
        raise UserError(
            f"{budget.trainer} does not fit into {budget.gigabytes:g} GB with that patch. The nearest that fits is "
            f"--patch {' '.join(map(str, fitting['patch_size']))} --batch {fitting['batch_size']}."
        )
    return fitting


def _iterate_smaller_configurations(configuration: Configuration, *, keep_batch: bool) -> Iterator[Configuration]:
    """Yield ever smaller configurations. As in nnU-Net's planner, the patch shrinks only at a batch size of 2."""
    yield configuration
    while not keep_batch and configuration["batch_size"] > _MIN_BATCH_SIZE:
        configuration = configuration | {"batch_size": configuration["batch_size"] - 1}
        yield configuration
    while patch := find_smaller_patch(configuration):
        configuration = replace_patch_size(configuration, patch)
        yield configuration


def _estimate_gigabytes(
    trainer: str, plans: Plans, dataset_json: dict[str, Any], configuration: Configuration
) -> float:
    from nnunet_ext.trainers.memory_estimation import estimate_memory  # imports torch
    from nnunet_ext.trainers.registry import find_trainer

    candidate_plans = plans | {"configurations": {"candidate": configuration}}
    return estimate_memory(find_trainer(trainer), candidate_plans, "candidate", dataset_json).gpu_bytes / 2**30
