"""``nnunet-ext preprocess``."""

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnunet_ext.cli import Commands
from nnunet_ext.formats.plan_constraints import FLAGS, Budget
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.utils.errors import UserError

_BUDGET_OPTIONS: dict[str, dict[str, Any]] = {
    "planner": {"metavar": "PLANNER", "help": "one of nnU-Net's planners, such as nnUNetPlannerResEncM"},
    "spacing": {"type": float, "nargs": "+", "metavar": "MM", "help": "the spacing: z y x, or y x to keep the slices"},
    "gigabytes": {"type": float, "metavar": "GB", "help": "the GPU's memory"},
    "trainer": {"metavar": "TRAINER", "help": "shrink the batch and the patch until this trainer fits that memory"},
    "patch": {"type": int, "nargs": "+", "metavar": "N", "help": "the patch size, slice axis first; two sizes for 2d"},
    "batch": {"type": int, "metavar": "N", "help": "the batch size"},
    "width": {"type": int, "metavar": "N", "help": "channels of the first stage (nnU-Net has 32)"},
}


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "preprocess",
        help="prepare a dataset for training, by nnU-Net's plans, a paper's or a model's",
        description="Write what nnUNetv2_plan_and_preprocess writes, faster. Existing plans and current data are kept.",
    )
    parser.add_argument("-d", required=True, nargs="+", metavar="ID", help="the ID or name of each dataset")
    parser.add_argument("-c", nargs="+", default=[], metavar="CONFIG", help="the configurations (default: all)")
    plans = parser.add_mutually_exclusive_group()
    plans.add_argument("--recipe", choices=PAPERS, help="a paper's spacing, window, patch, batch and widths")
    plans.add_argument("--like", type=Path, metavar="MODEL", help="a results directory or exported zip to fine-tune")
    parser.add_argument(
        "-p", "-plans_name", "-overwrite_plans_name", metavar="NAME", help="the name of existing or of new plans"
    )
    parser.add_argument("-np", type=int, metavar="N", help="cases at a time (default: one for each core, at most 8)")
    parser.add_argument("--verify_dataset_integrity", action="store_true", help="accepted; cases are always checked")
    add_budget_options(parser, FLAGS)
    parser.set_defaults(run=_run_command)


def add_budget_options(parser: argparse.ArgumentParser, fields: Iterable[str]) -> None:
    group = parser.add_argument_group("plan constraints")
    for field in fields:
        group.add_argument(FLAGS[field], dest=field, **_BUDGET_OPTIONS[field])


def parse_budget(arguments: argparse.Namespace) -> Budget:
    return Budget(**{field: getattr(arguments, field, None) for field in FLAGS})


def _run_command(arguments: argparse.Namespace) -> None:
    from nnunet_ext.preprocessing.dataset import preprocess_dataset

    threads = arguments.np
    budget = parse_budget(arguments)
    if arguments.like and (arguments.p or budget.to_dict()):
        raise UserError("--like takes the model's plans as they are, or its weights would not fit. Give it alone.")
    for dataset in arguments.d:
        if arguments.like:
            from nnunet_ext.inference.model import load_model
            from nnunet_ext.preprocessing.finetuning import prepare_finetuning

            model = load_model(arguments.like, configuration=next(iter(arguments.c), None))
            result = prepare_finetuning(dataset, model, arguments.c, threads=threads)
        else:
            result = preprocess_dataset(
                dataset, arguments.c, plans_name=arguments.p, recipe=arguments.recipe, budget=budget, threads=threads
            )
        print("To train fold 0 (without CUDA, add -device cpu):")
        for configuration in result.configurations:
            print(f"  {shlex.join(result.get_training_command(configuration))}")
