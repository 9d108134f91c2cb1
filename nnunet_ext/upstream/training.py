"""The internals of ``nnUNetTrainer`` that our trainers use, under every supported release."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.upstream.checkpoints import load_checkpoint_data
from nnunet_ext.utils.files import replace_file
from nnunet_ext.utils.global_state import override_mapping_item

# These options select an optimizer's kernels. They belong to the current device, and not to the saved state.
_IMPLEMENTATION_OPTIONS = ("fused", "foreach", "capturable")


def count_input_channels(plans: PlansManager, configuration: ConfigurationManager, dataset_json: dict[str, Any]) -> int:
    """Return the network's number of input channels, including those of a previous cascade stage."""
    return determine_num_input_channels(plans, configuration, dataset_json)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return ``module`` without the wrappers of DDP and ``torch.compile``."""
    module = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
    return getattr(module, "_orig_mod", module)


def unwrap_deep_supervision(loss: nn.Module) -> tuple[nn.Module, list[float]]:
    """Return the loss of one output, and the outputs' weights if ``loss`` is nnU-Net's deep supervision wrapper."""
    if isinstance(loss, DeepSupervisionWrapper):
        return loss.loss, [float(weight) for weight in loss.weight_factors]
    return loss, []


def convert_loss_weights(loss: nn.Module) -> nn.Module:
    """Make the deep supervision weights Python floats, in place: ``torch.compile`` cannot branch on NumPy's."""
    if isinstance(loss, DeepSupervisionWrapper):
        loss.weight_factors = tuple(map(float, loss.weight_factors))
    return loss


def is_upstream_loss_capturable(trainer: nnUNetTrainer) -> bool:
    """Return False if nnU-Net's loss reads the count of annotated voxels on the host, which a CUDA graph cannot."""
    return trainer.label_manager.has_regions or not trainer.label_manager.has_ignore_label


def register_network_hook(
    trainer: nnUNetTrainer, hook: Callable[[nn.Module], nn.Module]
) -> AbstractContextManager[None]:
    """Make ``trainer.initialize`` pass its new network through ``hook``, before the optimizer, compiler and DDP."""
    build_network = trainer.build_network_architecture

    @functools.wraps(build_network)  # nnU-Net inspects the signature.
    def build_hooked_network(*arguments: Any) -> nn.Module:
        return hook(build_network(*arguments).to(trainer.device))

    return override_mapping_item(vars(trainer), "build_network_architecture", build_hooked_network)


@contextmanager
def redirect_model_files(trainer: nnUNetTrainer) -> Iterator[None]:
    """Make ``on_train_start`` replace the files that all folds share atomically, and on rank 0 only."""
    model_directory, parent = Path(trainer.output_folder_base), None if trainer.rank else trainer.output_folder
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as staging_directory:
        with override_mapping_item(vars(trainer), "output_folder_base", staging_directory):
            yield
        for path in sorted(Path(staging_directory).iterdir()) if trainer.rank == 0 else ():
            replace_file(path, model_directory / path.name)


def advance_poly_scheduler(trainer: nnUNetTrainer) -> None:
    """If the scheduler is nnU-Net's polynomial decay over the whole run, evaluate it at ``trainer.step``."""
    scheduler, epoch_count = trainer.lr_scheduler, trainer.count_steps() / trainer.epoch_length
    if type(scheduler) is PolyLRScheduler and scheduler.max_steps in (trainer.num_epochs, epoch_count):
        scheduler.max_steps = epoch_count
        scheduler.step(trainer.step / trainer.epoch_length)


def is_exit_requested(trainer: nnUNetTrainer) -> bool:
    """Return whether nnU-Net's own handler, which exists from 2.9, has received SIGUSR1."""
    return getattr(trainer, "exit_training_flag", False)


def is_resume_requested(trainer: nnUNetTrainer) -> bool:
    """Return whether the command has ``--c``."""
    return trainer.logger.resume


def find_pretrained_checkpoint() -> Path | None:
    """Return the file of ``-pretrained_weights`` in this process's command. nnU-Net does not pass it to the trainer."""
    if "-pretrained_weights" not in sys.argv[:-1]:
        return None
    path = Path(sys.argv[sys.argv.index("-pretrained_weights") + 1])
    return find_checkpoint(path.parent, path.name)


def convert_outputs_to_numpy(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the outputs of ``validation_step``, which are device tensors from 2.9, as the epoch hooks expect them."""
    return [
        {key: value.detach().cpu().numpy() if torch.is_tensor(value) else value for key, value in output.items()}
        for output in outputs
    ]


def collect_trainer_state(trainer: nnUNetTrainer) -> dict[str, Any]:
    """Return nnU-Net's checkpoint entries. Unlike its own, they are also valid in the middle of an epoch."""
    log = trainer.logger.get_checkpoint()
    epoch_count = len(log["epoch_end_timestamps"])
    return {
        "network_weights": unwrap_module(trainer.network).state_dict(),
        "optimizer_state": trainer.optimizer.state_dict(),
        # A disabled scaler has an empty state, which an enabled one on another GPU would reject.
        "grad_scaler_state": (trainer.grad_scaler and trainer.grad_scaler.state_dict()) or None,
        "logging": {key: np.asarray(values[:epoch_count], float).tolist() for key, values in log.items()},
        "_best_ema": None if trainer._best_ema is None else float(trainer._best_ema),
        "current_epoch": epoch_count,
        "init_args": trainer.my_init_kwargs,
        "trainer_name": type(trainer).__name__,
        "inference_allowed_mirroring_axes": trainer.inference_allowed_mirroring_axes,
    }


def load_trainer_state(path: Path) -> dict[str, Any]:
    """Read a fold's checkpoint, with the opt-out from restricted unpickling that nnU-Net 2.9 documents."""
    trusted = os.environ.get("nnUNet_allow_unsafe_pickle", "").lower() in ("true", "1", "t")
    return load_checkpoint_data(find_checkpoint(path.parent, path.name) or path, trusted=trusted)


def restore_trainer_state(trainer: nnUNetTrainer, checkpoint: dict[str, Any]) -> None:
    """Load nnU-Net's checkpoint entries into an initialized trainer. A final checkpoint may lack the optimizer's."""
    unwrap_module(trainer.network).load_state_dict(checkpoint["network_weights"])
    trainer.current_epoch, trainer._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
    trainer.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
    trainer.logger.load_checkpoint(checkpoint["logging"])
    if "optimizer_state" in checkpoint:
        initial_groups = trainer.optimizer.param_groups
        trainer.optimizer.load_state_dict(checkpoint["optimizer_state"])
        for group, initial in zip(trainer.optimizer.param_groups, initial_groups, strict=True):
            group.update({key: initial[key] for key in initial if key in _IMPLEMENTATION_OPTIONS or key not in group})
    elif trainer.current_epoch < trainer.num_epochs:
        trainer.print_to_log_file("The checkpoint has no optimizer state, so the optimizer restarts.")
    if trainer.grad_scaler and checkpoint.get("grad_scaler_state"):
        trainer.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
