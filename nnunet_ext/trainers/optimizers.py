"""Building the optimizer of a ``Schedule``, and setting the learning rates of any optimizer's parameter groups."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.optim import SGD, Adam, AdamW, Optimizer

from nnunet_ext.trainers.muon import Muon
from nnunet_ext.trainers.schedule import compute_finetune_multiplier
from nnunet_ext.utils.global_state import override_mapping_item


def build_optimizer(trainer: nnUNetTrainer) -> Optimizer:
    """Return the optimizer of ``trainer.schedule``, with fused kernels where the device has them."""
    schedule, network, fused = trainer.schedule, trainer.network, trainer.device.type in ("cpu", "cuda")
    options: dict[str, Any] = {"lr": trainer.initial_lr, "weight_decay": trainer.weight_decay, "fused": fused}
    if schedule.optimizer == "Muon":
        return Muon(network, trainer.num_input_channels, momentum=schedule.momentum, **options)
    if schedule.optimizer == "SGD":
        return SGD(network.parameters(), momentum=schedule.momentum, nesterov=schedule.nesterov, **options)
    optimizer_class = AdamW if schedule.optimizer == "AdamW" else Adam
    return optimizer_class(network.parameters(), betas=(schedule.momentum or 0.9, 0.999), **options)


def is_fused_optimizer(optimizer: Optimizer) -> bool:
    """Return whether ``optimizer`` reads its learning rates and ``found_inf`` from device tensors."""
    return type(optimizer) in (SGD, Adam, AdamW, Muon) and all(group["fused"] for group in optimizer.param_groups)


def prepare_fused_state(optimizer: Optimizer) -> None:
    """Give each state tensor the device and strides of its parameter, since fused kernels index them alike."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if type(optimizer) is SGD and group["momentum"] and state.get("momentum_buffer") is None:
                # Fused SGD would leave its new buffer uninitialized if the first step is skipped.
                state["momentum_buffer"] = torch.zeros_like(parameter)
            for name, value in state.items():
                if name == "step":
                    state[name] = value.to(parameter.device, torch.float32)
                elif value is not None and value.stride() != parameter.stride():
                    state[name] = torch.empty_like(parameter).copy_(value)


def get_reference_rate(trainer: nnUNetTrainer) -> float:
    """Return the initial learning rate to which those of all groups are proportional.

    That is ``trainer.initial_lr`` if a group has it, and otherwise the largest. Like torch's schedulers, this
    function keeps each group's initial learning rate under ``"initial_lr"``.
    """
    rates = [float(group.setdefault("initial_lr", group["lr"])) for group in trainer.optimizer.param_groups]
    return trainer.initial_lr if trainer.initial_lr in rates else max(rates)


def set_learning_rate(trainer: nnUNetTrainer, learning_rate: float) -> None:
    """Give the reference group ``learning_rate``, and keep the other groups' initial ratios to it."""
    reference_rate = get_reference_rate(trainer)
    for group in trainer.optimizer.param_groups:
        group["lr"] = learning_rate * (group["initial_lr"] / reference_rate if reference_rate else 1)


@contextmanager
def apply_rate_suffixes(trainer: nnUNetTrainer, step: int) -> Iterator[None]:
    """Scale a scheduler's learning rates for ``_lr<X>`` and ``_finetune``, and restore them for its next update."""
    factor = trainer.peak_learning_rate / get_reference_rate(trainer) if trainer.peak_learning_rate else 1
    if trainer.finetune:
        factor *= compute_finetune_multiplier(step, trainer.count_steps())
    with ExitStack() as exit_stack:
        for group in trainer.optimizer.param_groups if factor != 1 else ():
            exit_stack.enter_context(override_mapping_item(group, "lr", group["lr"] * factor))
        yield
