"""Builds a model's networks with their weights, if possible without the slow import of nnU-Net's trainers."""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnunet_ext.acceleration.patching import restore_network
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.model.allowlist import resolve_architecture
from nnunet_ext.trainers import name_parser
from nnunet_ext.trainers.papers import COMPARATORS
from nnunet_ext.utils.errors import UserError

logger = logging.getLogger(__name__)

# Trainers that are known to build the network of the plans. Others are imported and asked, with the same result.
_PLANNED_NETWORK_TRAINERS = re.compile(
    r"nnUNetTrainer(Fast|DA5|NoDA|_DASegOrd0|_onlyMirror01|DiceLoss|CELoss|NoDeepSupervision)?"
    r"(_\d+epochs?)?(_?NoMirroring)?(_SV)?"
)
_RANDOM_INITIALIZERS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)


class FoldEnsemble(nn.Module):
    """Computes the mean of the folds' logits."""

    def __init__(self, folds: list[nn.Module]) -> None:
        super().__init__()
        self.folds = nn.ModuleList(folds)

    def forward(self, image: Tensor) -> Tensor:
        first, *others = (fold(image) for fold in self.folds)
        return sum(others, first) / len(self.folds) if others else first


class _SkipInitialization(TorchFunctionMode):
    """Leaves new parameters uninitialized, since a checkpoint replaces all of them. Buffers are computed as usual."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        is_skipped = isinstance(target, nn.Parameter) and function in _RANDOM_INITIALIZERS
        return target if is_skipped else function(*args, **kwargs)


def build_fold_ensemble(model: Model) -> FoldEnsemble:
    """Return the unpatched float32 networks on the CPU, in evaluation mode. They share their weights with ``model``.

    If the trainer is not installed, the network is that of the plans, provided that it takes the weights exactly.
    """
    is_planned = _is_planned_trainer(model.builder_name)
    trainer = None if is_planned else find_installed_trainer(model.builder_name)
    try:
        folds = [_build_network(model, trainer) for _ in model.weights]
        for network, weights in zip(folds, model.weights, strict=True):
            network.load_state_dict(weights, assign=True)
    except (RuntimeError, TypeError, ValueError, AssertionError, LookupError) as error:
        if not (is_planned or trainer):
            raise UserError(
                f"{model.directory} was trained by {model.builder_name!r}, which is not installed and builds its own "
                "network. Add the directory that defines it to the environment variable nnUNet_extTrainer."
            ) from error
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"The weights in {model.directory} do not fit the network in its plans.json ({reason}). "
            "Restore the plans that it was trained with."
        ) from error
    if not (is_planned or trainer):
        logger.info("The trainer %r is not installed, and its weights fit the plans' network.", model.builder_name)
    return FoldEnsemble(folds).float().eval().requires_grad_(False)


def has_planned_network(model: Model) -> bool:
    """Return whether the model's trainer is known to build exactly the network that ``nnUNetTrainer`` builds."""
    if _is_planned_trainer(model.builder_name):
        return True
    if not (trainer := find_installed_trainer(model.builder_name)):
        return False
    networks = [_build_network(model, builder) for builder in (trainer, None)]
    actual, planned = ([(type(each), repr(each), vars(each).get("forward")) for each in n.modules()] for n in networks)
    return actual == planned


def is_convertible(model: Model) -> bool:
    """Return whether the conversion of the network to another runtime is tested: nnU-Net's and the four papers'."""
    name = model.builder_name
    if parsed := name_parser.parse_trainer_name(name):
        return parsed.network not in COMPARATORS
    return _is_planned_trainer(name) or name == "nnUNetTrainerBN" or not find_installed_trainer(name)


def find_installed_trainer(name: str) -> Any:
    """Return the trainer class, or None if this host does not have it. No trainer is ever loaded from a model."""
    from nnunet_ext.trainers.registry import find_trainer

    try:
        return find_trainer(name)
    except UserError:
        return None


def _is_planned_trainer(name: str) -> bool:
    return bool(_PLANNED_NETWORK_TRAINERS.fullmatch(name_parser.split_suffixes(name).stem))


def _build_network(model: Model, trainer: Any) -> nn.Module:
    """Return the uninitialized network of ``trainer``, or that of the plans if it is None."""
    input_count, output_count = model.input_channels, model.labels.num_segmentation_heads
    with torch.random.fork_rng(devices=[]), _SkipInitialization():  # The caller's random state must not advance.
        if not trainer:
            network_class, arguments = resolve_architecture(model.configuration.configuration, model.directory)
            arguments["deep_supervision"] = False
            return network_class(input_channels=input_count, num_classes=output_count, **arguments)
        build, configuration = trainer.build_network_architecture, copy.deepcopy(model.configuration)
        leading = [model.plans, configuration]
        if "architecture_class_name" in inspect.signature(build).parameters:  # nnU-Net's previous signature
            leading = [configuration.network_arch_class_name, configuration.network_arch_init_kwargs]
            leading.append(configuration.network_arch_init_kwargs_req_import)
        return restore_network(build(*leading, input_count, output_count, enable_deep_supervision=False))
