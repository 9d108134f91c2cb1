"""Decides under which trainer name a model is exported, and what its recipient must install."""

import importlib
from typing import NamedTuple

from nnunet_ext.inference.backends.network_builder import find_installed_trainer, has_planned_network
from nnunet_ext.inference.model import Model
from nnunet_ext.trainers import name_parser
from nnunet_ext.trainers.papers import COMPARATORS


class ExportRequirements(NamedTuple):
    trainer_name: str
    description: str
    needs_source_file: bool = False


def resolve_requirements(model: Model) -> ExportRequirements:
    """Return the name of nnU-Net's own trainer where that builds the same network, so that no plugin is needed."""
    name, standalone = model.builder_name, "nnU-Net runs it without any plugin, under the trainer name {}."
    if has_planned_network(model):
        return ExportRequirements(name_parser.PREFIX, standalone.format(name_parser.PREFIX))
    if parsed := name_parser.parse_trainer_name(name):
        extra = " with the extra 'comparators'" if parsed.network in COMPARATORS else ""
        return ExportRequirements(name, f"It needs nnunet-ext{extra}, also where nnU-Net's commands run it.")
    for candidate in (name, name_parser.split_suffixes(name).stem):  # Suffixes do not change the network.
        trainer = find_installed_trainer(candidate)
        if trainer and trainer.__module__.startswith("nnunetv2.") and _is_module_attribute(trainer):
            return ExportRequirements(candidate, standalone.format(candidate))
    description = (
        f"The trainer {name} comes with neither nnU-Net nor nnunet-ext, and its source file is not in this export. "
        "Pass it on too: its directory goes in the environment variable nnUNet_extTrainer."
    )
    return ExportRequirements(name, description, needs_source_file=True)


def _is_module_attribute(trainer: type) -> bool:
    """Return whether the class is defined in its module's source, and not derived on demand for a suffix."""
    return trainer.__name__ in vars(importlib.import_module(trainer.__module__))
