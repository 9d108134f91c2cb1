"""The base class of all trainers of nnunet-ext, and of a user's own."""

import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn
from torch.utils._pytree import tree_map_only

from nnunet_ext.acceleration.activation_checkpointing import apply_activation_checkpointing
from nnunet_ext.acceleration.allocator import enable_huge_pages, retain_heap_memory
from nnunet_ext.acceleration.autotune import verify_training
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.kernel_selection import select_kernels
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.acceleration.verdict import Verdict
from nnunet_ext.datasets.training_setup import prepare_dataset, resolve_split
from nnunet_ext.formats.case_list import strip_case_list
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.trainers import memory_estimation, network_spec, run_settings
from nnunet_ext.trainers.batch_norm_recalibration import recalibrate_batch_norm
from nnunet_ext.trainers.callbacks.checkpoint import CheckpointCallback, TrainingProgress
from nnunet_ext.trainers.callbacks.cpu_threads import create_thread_callbacks
from nnunet_ext.trainers.callbacks.interface import CallbackList
from nnunet_ext.trainers.callbacks.metrics_logger import LossCsvLogger, TensorBoardLogger
from nnunet_ext.trainers.callbacks.non_finite_guard import NonFiniteGuard
from nnunet_ext.trainers.callbacks.progress_bar import ProgressBar
from nnunet_ext.trainers.callbacks.provenance import ProvenanceRecorder
from nnunet_ext.trainers.callbacks.run_metadata import RunMetadataWriter
from nnunet_ext.trainers.callbacks.signals import SignalCallback
from nnunet_ext.trainers.data.seeded_loader import Batch, SeededBatchIterator
from nnunet_ext.trainers.dataloaders import close_dataloaders, create_dataloaders
from nnunet_ext.trainers.distributed import get_rank, run_on_rank_zero
from nnunet_ext.trainers.loop import run_training_loop, schedule_step
from nnunet_ext.trainers.losses import DeepSupervisionLoss, SegmentationLoss
from nnunet_ext.trainers.optimizers import build_optimizer, get_reference_rate
from nnunet_ext.trainers.papers import Augmentation
from nnunet_ext.trainers.safeguards import validate_plans_unchanged
from nnunet_ext.trainers.schedule import MUON_SCHEDULE, NNUNET_SCHEDULE, Schedule
from nnunet_ext.trainers.train_step import TrainStep, can_compile
from nnunet_ext.trainers.trainer_identity import list_user_classes
from nnunet_ext.upstream import training as upstream
from nnunet_ext.upstream.validation import validate_in_process
from nnunet_ext.utils.errors import UserError

_SMALL_BATCH_VOXELS = 2**20
_RECALIBRATION_BATCH_COUNT = 16


class ExtTrainer(nnUNetTrainer):
    """Trains any network on the accelerated path, resumable at any step. Class attributes configure it.

    Attributes:
        network_class: Called with a ``NetworkSpec`` and ``network_options``. None selects the plans' network.
        network_options: The keyword arguments of ``network_class``.
        loss_class: A subclass of ``SegmentationLoss``. None selects nnU-Net's loss.
        schedule: The optimizer and its learning rate.
        steps: The length of the run. None selects nnU-Net's ``num_epochs``.
        batch_norm: Whether ``spec.norm`` creates batch norm instead of the plans' norm.
        cuda_graphs: Whether small plans may replay the step as a CUDA graph, which runs the Python code of the network
            and the loss only once. None allows it unless the trainer has user code.
    """

    network_class: Callable[..., nn.Module] | None = None
    network_options: Mapping[str, Any] = MappingProxyType({})
    loss_class: type[SegmentationLoss] | None = None
    schedule: Schedule = NNUNET_SCHEDULE
    steps: int | None = None
    batch_norm = False
    cuda_graphs: bool | None = None
    seed: int | None = None
    mirroring = True
    finetune = False
    peak_learning_rate: float | None = None
    augmentation: Augmentation = "nnU-Net's"
    revision = 1  # Incremented when the same name starts to train differently, so that such folds are not mixed.
    seconds_between_checkpoints = 300.0

    grad_scaler: torch.GradScaler | None
    verdict: Verdict | None = None
    _train_step: TrainStep | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not isinstance(cls.schedule, Schedule | property):
            raise UserError(f"{cls.__name__}.schedule is {cls.schedule!r}, expected a Schedule.")
        if not isinstance(cls.steps, property) and not (
            cls.steps is None or (type(cls.steps) is int and cls.steps > 0)
        ):
            raise UserError(f"{cls.__name__}.steps is {cls.steps!r}, expected an integer above 0 or None.")

    # nnU-Net stores the arguments that this signature names, so it must be the parent's.
    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        super().__init__(plans, configuration, fold, strip_case_list(dataset_json), device)
        self.step, self.rank, self.progress = 0, get_rank(), TrainingProgress()
        self.initial_lr, self.weight_decay = self.schedule.rate, self.schedule.weight_decay
        run_settings.apply_class_settings(self)
        self.provenance, self.signals, self.checkpoints = ProvenanceRecorder(), SignalCallback(), CheckpointCallback()
        reporters = (TensorBoardLogger(), LossCsvLogger(), ProgressBar(), RunMetadataWriter())
        self.callbacks = CallbackList(
            self.signals, *reporters, NonFiniteGuard(), *create_thread_callbacks(self), self.checkpoints
        )

    @property
    def unwrapped_network(self) -> nn.Module:
        """The network without the wrappers of DDP and ``torch.compile``."""
        return upstream.unwrap_module(self.network)

    @property
    def lung_mask_channel(self) -> int | None:
        return DatasetJson(self.dataset_json).lung_mask_channel

    @property
    def overrides_learning_rate(self) -> bool:
        return type(self).learning_rate is not ExtTrainer.learning_rate

    @property
    def uses_scheduler(self) -> bool:
        """Whether a scheduler from ``configure_optimizers`` sets the learning rates, instead of ``learning_rate``."""
        return self.lr_scheduler is not None and not self.overrides_learning_rate

    def count_steps(self) -> int:
        """Return the length of the run."""
        return self.steps or self.num_epochs * self.epoch_length

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of the zero-based ``step``. Other parameter groups keep their ratios to it."""
        return self.initial_lr * self.schedule.compute_multiplier(step, self.count_steps(), finetune=self.finetune)

    # Building the network, optimizer and loss

    def initialize(self) -> None:
        plans, directory = self.plans_manager.plans, Path(self.output_folder)
        prepare_dataset(plans, self.configuration_name)
        inputs = (plans, self.dataset_json, self.configuration_name)
        run_on_rank_zero(lambda: validate_plans_unchanged(directory.parent, *inputs, locked_directory=directory))
        if self.seed is None:
            self.seed = run_on_rank_zero(lambda: secrets.randbelow(2**31))
        if self.device.type == "cpu":
            enable_huge_pages()
        run_settings.apply_class_settings(self)
        run_settings.seed_initialization(self)
        with upstream.register_network_hook(self, self._accelerate_network):
            super().initialize()
        self._adopt_optimizer()

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        arguments = (configuration_manager, num_input_channels, num_output_channels)
        if cls.network_class is None:
            network = nnUNetTrainer.build_network_architecture(plans_manager, *arguments, enable_deep_supervision)
        else:
            spec = network_spec.create_network_spec(*arguments, batch_norm=cls.batch_norm)
            network = cls.network_class(spec, **cls.network_options)
            network_spec.set_deep_supervision(network, enable_deep_supervision)
        return accelerate_network(network, keep_memory=True)

    def _accelerate_network(self, network: nn.Module) -> nn.Module:
        """Resolve the acceleration settings, which all ranks adopt from rank 0's check against the reference."""
        shape = (self.batch_size, self.num_input_channels, *self.configuration_manager.patch_size)
        voxel_count = self.batch_size * math.prod(shape[2:])
        config = AccelerationConfig.resolve(
            self.device, training=True, compile=self._do_i_compile(), batch_voxels=voxel_count
        )
        allows_graphs = not list_user_classes(type(self)) if self.cuda_graphs is None else self.cuda_graphs
        is_capturable = not self.is_ddp and (self.loss_class is not None or upstream.is_upstream_loss_capturable(self))
        config = replace(config, cuda_graphs=config.cuda_graphs and allows_graphs and is_capturable)
        if "forward" in vars(network):  # A network from an overridden build_network_architecture stays as it is.
            self.verdict = run_on_rank_zero(lambda: verify_training(network, config, shape))
            select_kernels(self.verdict.kernels)
            config = replace(config, accelerate=self.verdict.accelerate)
            accelerate_network(network, config, keep_memory=True)
            self.print_to_log_file(f"{config.describe()}. {self.verdict.describe()}")
        self.acceleration = config
        if self.grad_scaler and config.dtype != torch.float16:
            self.grad_scaler = torch.GradScaler("cuda", enabled=False)
        self._available_bytes = memory_estimation.get_available_memory(self.device)
        if memory_estimation.exceeds_memory(self, self._available_bytes):
            self.acceleration = replace(config, cuda_graphs=False)  # A graph's private pool would add to the peak.
            block_count = apply_activation_checkpointing(network)
            self.print_to_log_file(f"GPU memory is low, so {block_count} blocks use activation checkpointing.")
        return network

    def _do_i_compile(self) -> bool:
        return super()._do_i_compile() and can_compile(self.device)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        """Return the optimizer of ``schedule``, and no scheduler: the learning rate is a function of the step."""
        return build_optimizer(self), None

    def _adopt_optimizer(self) -> None:
        """Take the peak learning rate from a user's optimizer, and reject a suffix that would have no effect."""
        reference_rate, name = get_reference_rate(self), type(self.optimizer).__name__
        if self.schedule is MUON_SCHEDULE and name != "Muon":
            raise UserError(
                f"{type(self).__name__}.configure_optimizers returns {name}, expected Muon. Remove _Muon from the name."
            )
        if not self.overrides_learning_rate:
            self.initial_lr = self.peak_learning_rate or reference_rate
        elif self.peak_learning_rate:
            self.initial_lr = 2 * self.peak_learning_rate
            doubled_rate = self.learning_rate(self.count_steps() // 2)
            self.initial_lr = self.peak_learning_rate
            if doubled_rate == self.learning_rate(self.count_steps() // 2):
                raise UserError(
                    f"{type(self).__name__}.learning_rate does not use self.initial_lr={self.initial_lr}, so the "
                    "suffix _lr would have no effect. Use it there, or remove the suffix."
                )

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        network_spec.set_deep_supervision(self.unwrapped_network, enabled)

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        if self.enable_deep_supervision and (outputs := network_spec.get_supervised_outputs(self.unwrapped_network)):
            return [list(output.scale) for output in outputs]
        return super()._get_deep_supervision_scales()

    def _build_loss(self) -> nn.Module:
        """Sum the loss of one output over the supervised outputs, with the network's weights or else nnU-Net's."""
        if not network_spec.has_deep_supervision(self.unwrapped_network):
            self.enable_deep_supervision = False
        weights = [output.weight for output in network_spec.get_supervised_outputs(self.unwrapped_network)]
        if self.loss_class is None and not weights:
            return upstream.convert_loss_weights(super()._build_loss())
        if not self.enable_deep_supervision:
            return self._build_output_loss()
        weights = weights or upstream.unwrap_deep_supervision(super()._build_loss())[1]
        return DeepSupervisionLoss(self._build_output_loss(), weights)

    def _build_output_loss(self) -> nn.Module:
        if self.loss_class is None:
            return upstream.unwrap_deep_supervision(super()._build_loss())[0]
        return self.loss_class(
            regions=self.label_manager.has_regions,
            ignore_label=self.label_manager.ignore_label,
            batch_dice=self.configuration_manager.batch_dice,
            ddp=self.is_ddp,
        )

    # Data

    def do_split(self) -> tuple[list[str], list[str]]:
        """Return nnU-Net's split, except that new folds keep each patient's cases together and leaks are rejected."""
        return resolve_split(Path(self.preprocessed_dataset_folder), self.fold, super().do_split)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        settings = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        is_mirrored = self.mirroring and self.augmentation != "none"
        return settings if is_mirrored else run_settings.disable_mirroring(self, settings)

    def get_dataloaders(self) -> tuple[Any, Any]:
        options: dict[str, Any] = {"augmentation": self.augmentation, "lung_mask_channel": self.lung_mask_channel}
        return create_dataloaders(self, super().get_dataloaders, optimize=True, **options)

    def _shutdown_dataloaders(self) -> None:
        close_dataloaders(self)
        super()._shutdown_dataloaders()

    # Training

    def run_training(self) -> None:
        self.provenance.on_run_start(self)
        try:
            with self.retain_memory():
                run_training_loop(self)
        except torch.OutOfMemoryError as error:
            setting = (type(self).__name__, self.plans_manager.plans, self.configuration_name)
            available_bytes = getattr(self, "_available_bytes", memory_estimation.get_available_memory(self.device))
            raise memory_estimation.create_out_of_memory_error(*setting, available_bytes) from error

    def retain_memory(self) -> AbstractContextManager[None]:
        """Return a context in which small batches on a CPU reuse freed memory, which saves page faults."""
        voxel_count = self.configuration_manager.batch_size * math.prod(self.configuration_manager.patch_size)
        is_small = self.device.type == "cpu" and voxel_count <= _SMALL_BATCH_VOXELS
        return retain_heap_memory() if is_small else nullcontext()

    def on_train_start(self) -> None:
        self.provenance.on_train_start(self)
        with upstream.redirect_model_files(self):
            super().on_train_start()

    def on_train_epoch_start(self) -> None:
        self.network.train()
        if self.uses_scheduler and self.progress.scheduler_epoch != self.current_epoch:
            self.lr_scheduler.step(self.current_epoch)
            self.progress.scheduler_epoch = self.current_epoch
        with schedule_step(self, self.current_epoch * self.epoch_length):
            learning_rate = float(self.optimizer.param_groups[0]["lr"])
        self.print_to_log_file(f"\nEpoch {self.current_epoch}, from step {self.step} of {self.count_steps()}")
        self.print_to_log_file(f"Current learning rate: {learning_rate:.5g}")
        self.logger.log("lrs", learning_rate, self.current_epoch)

    def train_step(self, batch: Batch) -> dict[str, Any]:
        """Take a ``TrainStep``. The returned loss stays on the device, and is NaN if the step was skipped."""
        components = (self.network, self.loss, self.optimizer, self.grad_scaler)
        if self._train_step is None or self._train_step.components != components:
            compile_loss = self.acceleration.compile and not self.is_ddp and not list_user_classes(type(self))
            self._train_step = TrainStep(
                *components, compile_loss=compile_loss, cuda_graph=self.acceleration.cuda_graphs
            )
        inputs = tree_map_only(
            torch.Tensor, lambda x: x.to(self.device, non_blocking=True), (batch["data"], batch["target"])
        )
        return {"loss": self._train_step(*inputs)}

    def on_validation_epoch_start(self) -> None:
        if isinstance(loader := self.dataloader_train, SeededBatchIterator):
            recent_steps = range(max(0, self.step - _RECALIBRATION_BATCH_COUNT), self.step)
            images = (loader.get_batch(step)["data"].to(self.device) for step in recent_steps)
            recalibrate_batch_norm(self.unwrapped_network, images)
        super().on_validation_epoch_start()

    def on_train_end(self) -> None:
        self._train_step = None  # This frees a CUDA graph's memory pool.
        self.optimizer.zero_grad(set_to_none=True)
        super().on_train_end()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        is_cascade_stage = self.is_cascaded or self.configuration_manager.next_stage_names
        if self.device.type == "cpu" and not is_cascade_stage and not self.is_ddp:
            validate_in_process(self, save_probabilities)
        else:
            super().perform_actual_validation(save_probabilities)
        self.provenance.on_validation_end(self)

    # Checkpoints

    def save_checkpoint(self, filename: str | Path) -> None:
        self.callbacks.flush_results(self)
        self.callbacks.call_hook("on_checkpoint_save", self)
        self.checkpoints.save_state(self, Path(filename))

    def load_checkpoint(self, checkpoint: str | Path | dict[str, Any]) -> None:
        """Load a file of either format, or its content."""
        if not self.was_initialized:
            self.initialize()
        is_path = not isinstance(checkpoint, dict)
        self.provenance.on_checkpoint_load(self, checkpoint if is_path else None)
        content = checkpoint if isinstance(checkpoint, dict) else upstream.load_trainer_state(Path(checkpoint))
        self.checkpoints.restore_state(self, content)
        self._train_step = None  # The optimizer has new state tensors.
