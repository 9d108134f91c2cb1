"""The flags that select trained models, shared by ``predict`` and ``export``."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.paths import find_dataset_directory

if TYPE_CHECKING:
    from nnunet_ext.inference.model import Model


class StoreOnce(argparse.Action):
    """Rejects a repeated flag, of which argparse would silently keep the last value."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, *_: Any) -> None:  # type: ignore[override]
        if getattr(namespace, self.dest) not in (self.default, value):
            parser.error(f"{self.option_strings[0]} takes one value, and is given twice")
        setattr(namespace, self.dest, value)


def add_model_arguments(parser: argparse.ArgumentParser, summary: str = "") -> None:
    group = parser.add_argument_group("model", f"Give -m, or -d and -c. {summary}")
    source = group.add_mutually_exclusive_group()
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend"}
    source.add_argument(
        "-m", type=Path, metavar="MODEL", help="a results directory, a hub download or a zip", **repeatable
    )
    source.add_argument("-d", action=StoreOnce, metavar="ID", help="a dataset in nnUNet_results, by number or name")
    add = group.add_argument
    add("-c", metavar="CONFIG", help="the configuration, such as 3d_fullres", **repeatable)
    add("-tr", metavar="TRAINER", help="the trainer; default: nnUNetTrainer", **repeatable)
    add("-p", metavar="PLANS", help="the plans; default: nnUNetPlans", **repeatable)
    add("-f", metavar="FOLD", help="the folds; default: every numbered fold that is trained, else 'all'", **repeatable)
    add(
        "-chk",
        action=StoreOnce,
        default=FINAL_CHECKPOINT,
        metavar="NAME",
        help="in either format; default: %(default)s",
    )


def load_selected_models(arguments: argparse.Namespace) -> list["Model"]:
    """Load one model for each combination of the flags' values."""
    if not (arguments.m or (arguments.d and arguments.c)):
        raise UserError("No model is given. Name one with -m MODEL, or with -d ID -c CONFIG.")
    sources = arguments.m or _find_results_directories(arguments)
    from nnunet_ext.inference.model import load_model

    models = [
        load_model(source, arguments.f, arguments.chk, configuration)
        for source in dict.fromkeys(sources)
        for configuration in ([None] if (source / "plans.json").exists() else dict.fromkeys(arguments.c or [None]))
    ]
    for flag, requested, available in (
        ("-tr", arguments.tr, {name for model in models for name in (model.trainer_name, model.builder_name)}),
        ("-c", arguments.c, {model.configuration_name for model in models}),
    ):
        if arguments.m and (missing := set(requested or ()) - available):
            raise UserError(f"No model given with -m matches {flag} {min(missing)}. Omit {flag}, or use -d.")
    return models


def _find_results_directories(arguments: argparse.Namespace) -> list[Path]:
    dataset = find_dataset_directory("nnUNet_results", arguments.d)
    names = itertools.product(arguments.tr or ["nnUNetTrainer"], arguments.p or ["nnUNetPlans"], arguments.c)
    directories = [dataset / str(ModelName(*parts)) for parts in names]
    if missing := [directory for directory in directories if not directory.is_dir()]:
        trained = ", ".join(sorted(path.name for path in dataset.glob("*__*__*"))) or "none"
        raise UserError(f"There is no model at {missing[0]}. Check -tr, -p and -c against those trained: {trained}.")
    return directories
