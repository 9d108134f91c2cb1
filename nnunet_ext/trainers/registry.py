"""Creates the trainer class for each valid name, on demand."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.architectures import reference_networks
from nnunet_ext.trainers import name_parser, paper_trainers
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.baseline import BaselineTrainer
from nnunet_ext.trainers.name_parser import TrainerName
from nnunet_ext.trainers.papers import COMPARATORS, Variant
from nnunet_ext.trainers.schedule import MUON_SCHEDULE
from nnunet_ext.upstream.trainer_discovery import find_trainer_class, search_trainer_directories
from nnunet_ext.utils.errors import UserError

_COMPARATOR_BUILDERS = {
    "BasicUNet": reference_networks.build_basic_unet,
    "ResUNet": reference_networks.build_residual_unet,
    "VNet": reference_networks.build_vnet,
    "UNETR": reference_networks.build_unetr,
    "SwinUNETR": reference_networks.build_swin_unetr,
}
_registered_trainers: dict[str, type[nnUNetTrainer]] = {}


@functools.cache  # pickle requires one class for each name.
def get_trainer_class(name: str) -> Any:
    """Return a trainer class that nnunet-ext defines. A mistyped ``name`` raises a ``UserError`` with suggestions."""
    parsed = name_parser.parse_trainer_name(name)
    if parsed is None:
        suggestions = name_parser.suggest_trainer_names(name)
        hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
        raise UserError(f"There is no trainer {name}.{hint} Expected {name_parser.GRAMMAR}; see `nnunet-ext list`.")
    if not parsed.network:
        return _derive_trainer(BaselineTrainer, parsed, __name__)
    paper = parsed.source_paper
    paper_trainer = getattr(paper_trainers, paper.trainer if paper else "nnUNetTrainerFast")
    if parsed.network in COMPARATORS:
        base, builder = ExtTrainer, staticmethod(_COMPARATOR_BUILDERS[parsed.network])
        attributes = {"network_class": builder, "loss_class": paper_trainer.loss_class}
    else:
        variant = paper.variants[parsed.variant] if paper and parsed.variant else Variant("the complete network")
        base, attributes = paper_trainer, {"network_options": variant.options, **variant.settings}
        if parsed.paper and paper:
            attributes |= {"network_options": {**paper.options, **variant.options}, "threshold": paper.threshold}
    if parsed.paper and paper:
        attributes["loss_class"] = getattr(paper_trainer, "paper_loss_class", paper_trainer.loss_class)
        attributes |= {"schedule": paper.schedule, "batch_norm": True, "augmentation": paper.augmentation}
        attributes["revision"] = base.revision + 1  # In release 0.1.0, _paper kept nnU-Net's augmentation.
    return _derive_trainer(base, parsed, __name__, **attributes)


def find_trainer(name: str) -> Any:
    """Return the class of any trainer that nnU-Net finds: nnunet-ext's, nnU-Net's or a user's."""
    return get_trainer_class(name) if name_parser.parse_trainer_name(name) else find_trainer_class(name)


def register_trainer(trainer: type[nnUNetTrainer]) -> None:
    """Let nnU-Net find, in this process, a class that is in no file, such as one that a notebook defines."""
    name = trainer.__name__
    if name_parser.parse_trainer_name(name) or search_trainer_directories(name, _list_user_directories()):
        if find_trainer(name) is not trainer:
            raise UserError(f"trainer is a class named {name}, and another trainer has that name. Rename the class.")
    elif not name.startswith(name_parser.PREFIX):
        raise UserError(f"trainer is a class named {name}; expected a name that starts with {name_parser.PREFIX}.")
    else:
        _registered_trainers[name] = trainer


def with_suffixes(*trainers: type[nnUNetTrainer]) -> Callable[[str], type[nnUNetTrainer]]:
    """Create a module ``__getattr__`` that serves each of ``trainers`` with suffixes, such as ``_200steps_seed1``.

    nnU-Net's commands find such names without it. With it they can also be imported from the calling module.

    Args:
        trainers: Subclasses of ``nnUNetTrainer``. Only subclasses of ``ExtTrainer`` accept ``_Muon``.

    Returns:
        The function to assign to ``__getattr__``. It also serves all that the module's previous one served.

    Raises:
        UserError: From that function, for ``_Muon`` on a class that is no ``ExtTrainer``.
    """
    module_globals = sys._getframe(1).f_globals
    previous_getattr = module_globals.get("__getattr__")
    classes = {trainer.__name__: trainer for trainer in trainers}

    def get_attribute(name: str) -> type[nnUNetTrainer]:
        if trainer := _resolve_suffixes(name, classes.get, module_globals["__name__"]):
            return trainer
        if previous_getattr:
            return previous_getattr(name)
        raise AttributeError(name)

    return get_attribute


def __getattr__(name: str) -> type[nnUNetTrainer]:
    """nnU-Net finds a trainer with ``hasattr``, which would suppress a suggestion raised as ``AttributeError``."""
    if name_parser.parse_trainer_name(name):
        return get_trainer_class(name)
    if trainer := _registered_trainers.get(name) or _resolve_suffixes(name, _find_base_trainer, __name__):
        return trainer
    if name_parser.suggest_trainer_names(name):
        return get_trainer_class(name)
    raise AttributeError(name)


def _list_user_directories() -> list[Path]:
    """Return the entries of ``nnUNet_extTrainer``, except the plugin's own."""
    directories = map(Path, filter(None, os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)))
    return [directory for directory in directories if not (directory / "nnunet_ext_trainers.py").exists()]


def _find_base_trainer(name: str) -> type[nnUNetTrainer] | None:
    if name == name_parser.PREFIX:  # The baseline's valid names are in the grammar.
        return None
    return search_trainer_directories(name, _list_user_directories()) or _registered_trainers.get(name)


def _resolve_suffixes(
    name: str, find_base: Callable[[str], type[nnUNetTrainer] | None], module: str
) -> type[nnUNetTrainer] | None:
    """Apply the suffixes of ``name`` to the class with the longest name that ``find_base`` knows."""
    *splits, _ = name_parser.iterate_suffix_splits(name)
    for parsed in reversed(splits):
        base = find_base(parsed.stem)
        if base and not vars(base).get("_is_derived"):  # Otherwise suffixes could repeat, or come in any order.
            return _derive_cached_trainer(base, parsed, module)
    return None


def _derive_trainer(base: Any, name: TrainerName, module: str, **attributes: Any) -> Any:
    """Subclass ``base`` with ``attributes`` and with those that the suffixes in ``name`` set."""
    if str(name) == base.__name__:
        return base
    if name.muon and not issubclass(base, ExtTrainer):
        raise UserError(
            f"The trainer {name} has the suffix _Muon, which requires a subclass of ExtTrainer, and {base.__name__} is "
            "none. Derive it from ExtTrainer, or use nnUNetTrainerFast_Muon for nnU-Net's own network."
        )
    suffix_attributes = {
        "steps": name.steps,
        "seed": name.seed,
        "mirroring": None if name.mirroring else False,
        "finetune": name.finetune or None,
        "schedule": MUON_SCHEDULE if name.muon else None,
        "peak_learning_rate": float(name.learning_rate) if name.learning_rate else None,
    }
    attributes |= {key: value for key, value in suffix_attributes.items() if value is not None}
    bases = (base,) if issubclass(base, ExtTrainer | BaselineTrainer) else (BaselineTrainer, base)
    return type(str(name), bases, {"__module__": module, "_is_derived": True, **attributes})


_derive_cached_trainer: Callable[..., Any] = functools.cache(_derive_trainer)
