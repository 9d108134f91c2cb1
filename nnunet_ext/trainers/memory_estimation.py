"""A network's parameter count and training memory, estimated on meta tensors, and the response to running out."""

import math
import shlex
import weakref
from typing import Any, NamedTuple

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nnunet_ext.acceleration.activation_checkpointing import apply_activation_checkpointing
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.upstream.training import count_input_channels
from nnunet_ext.utils.errors import UserError


class MemoryEstimate(NamedTuple):
    """A network's number of ``parameters``, and the peak size of the tensors in a training step."""

    parameters: int
    training_bytes: int

    @property
    def gpu_bytes(self) -> int:
        """``training_bytes`` plus a margin for kernel workspaces, allocator fragmentation and the CUDA context."""
        return self.training_bytes * 4 // 3 + 2**30


def estimate_memory(
    trainer: Any,
    plans: dict[str, Any],
    configuration: str,
    dataset_json: dict[str, Any],
    dtype: torch.dtype = torch.bfloat16,
    *,
    batch_size: int | None = None,
    recompute: bool = False,
) -> MemoryEstimate:
    """Estimate one step of the class ``trainer``, with activations of ``dtype``.

    ``recompute`` enables activation checkpointing. The estimate excludes the process itself, kernel workspaces, and
    the temporary copies of the accelerated layers.
    """
    plans_manager = PlansManager(plans)
    settings = plans_manager.get_configuration(configuration)
    channel_count = count_input_channels(plans_manager, settings, dataset_json)
    class_count = plans_manager.get_label_manager(dataset_json).num_segmentation_heads
    with torch.device("meta"):
        network = trainer.build_network_architecture(plans_manager, settings, channel_count, class_count, True)
        images = torch.empty(batch_size or settings.batch_size, channel_count, *settings.patch_size, dtype=dtype)
    if "forward" in vars(network):  # Resolved at the first call, the configuration would undo the checkpointing.
        accelerate_network(network, AccelerationConfig.resolve(images.device, training=True))
    for layer in network.to(dtype).modules():
        if isinstance(layer, torch.nn.Mish):  # Its meta gradient is several operations, but a device runs only one.
            vars(layer)["forward"] = torch.nn.GELU().forward
    if recompute:
        apply_activation_checkpointing(network)
    with _PeakMemoryTracker() as tracker:
        outputs = tree_leaves(network(images))
        torch.stack([logits.log_softmax(1).mul(logits.softmax(1)).sum() for logits in outputs]).sum().backward()
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    moment_count = 2 if hasattr(trainer, "schedule") and trainer.schedule.optimizer != "SGD" else 1
    return MemoryEstimate(parameter_count, tracker.peak_bytes + 4 * (1 + moment_count) * parameter_count)


def get_available_memory(device: torch.device) -> float:
    """Return the bytes of a GPU that are free or reserved by this process, and infinity for other devices."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def exceeds_memory(trainer: Any, available_bytes: float) -> bool:
    """Return whether a step of the initialized ``trainer`` is estimated to need more than ``available_bytes``."""
    if math.isinf(available_bytes):
        return False
    arguments = (trainer.plans_manager.plans, trainer.configuration_name, trainer.dataset_json)
    try:
        estimate = estimate_memory(type(trainer), *arguments, trainer.acceleration.dtype, batch_size=trainer.batch_size)
    except (RuntimeError, NotImplementedError):  # A user's network may need values, which meta tensors lack.
        return False
    return estimate.gpu_bytes > available_bytes


def create_out_of_memory_error(
    trainer: str, plans: dict[str, Any], configuration: str, available_bytes: float
) -> UserError:
    """Return an error with the command that plans for ``available_bytes``, with the same planner, spacing and width."""
    gigabytes, request = math.floor(available_bytes / 2**29) / 2, plans.get("nnunet_ext", {})
    previous_budget = request.get("budget", {})
    if previous_budget.get("trainer") == trainer:  # The estimate for these plans was too low.
        gigabytes = min(gigabytes, math.floor(previous_budget["gigabytes"] * 1.5) / 2)
    planner = plans.get("experiment_planner_used")
    retained = {field: previous_budget.get(field) for field in ("spacing", "width")}
    budget = Budget(
        None if planner == "ExperimentPlanner" else planner, gigabytes=max(gigabytes, 1), trainer=trainer, **retained
    )
    name = f"{plans['plans_name']}_{budget.gigabytes:g}GB"
    recipe = ["--recipe", request["recipe"]] if request.get("recipe") else []
    argv = ["nnunet-ext", "preprocess", "-d", plans["dataset_name"], "-c", configuration, "-p", name, *recipe]
    return UserError(
        f"{trainer} ran out of the {available_bytes / 2**30:.1f} GB that are free on the GPU. Create plans that fit, "
        f"and then train with -p {name}:\n  {shlex.join([*argv, *budget.to_argv()])}"
    )


class _PeakMemoryTracker(TorchDispatchMode):
    """Counts the bytes of each new storage until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._storages.update(leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._storages))
        return result
