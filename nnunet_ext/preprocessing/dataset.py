"""From a raw dataset to everything that ``nnUNetv2_train`` reads."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_ext.formats.case_list import CASE_LIST_FILE, SPLITS_FILE
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.plans import Plans, resolve_configuration
from nnunet_ext.preprocessing.constrained_plans import create_constrained_plans
from nnunet_ext.preprocessing.fingerprint import FINGERPRINT_FILE
from nnunet_ext.preprocessing.preprocessed_directory import PreprocessedDirectory
from nnunet_ext.preprocessing.recipe_plans import create_recipe_plans
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.upstream.planner import DEFAULT_PLANS
from nnunet_ext.utils.errors import UserError

# The plans whose name determines how they are created.
KNOWN_PLANS: dict[str, dict[str, Any]] = {
    DEFAULT_PLANS: {},
    **{f"nnUNetResEncUNet{size}Plans": {"planner": f"nnUNetPlannerResEnc{size}"} for size in ("M", "L", "XL")},
    **{f"{DEFAULT_PLANS}_{recipe}": {"recipe": recipe} for recipe in PAPERS},
}
_RESERVED_FILES = ("dataset.json", FINGERPRINT_FILE, SPLITS_FILE, CASE_LIST_FILE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreprocessingResult:
    """What preprocessing wrote, and how to train on it.

    Attributes:
        folder: The dataset's directory in ``nnUNet_preprocessed``.
        plans: The name of the plans.
        configurations: The configurations whose data is ready.
        trainer: The trainer that the plans are meant for.
        pretrained_weights: The checkpoint to fine-tune, if any.
    """

    folder: Path
    plans: str
    configurations: Sequence[str]
    trainer: str = "nnUNetTrainerFast"
    pretrained_weights: Path | None = None

    def get_training_command(self, configuration: str) -> list[str]:
        """Return the arguments of the command that trains fold 0."""
        dataset_id = self.folder.name.removeprefix("Dataset").partition("_")[0].lstrip("0")
        command = ["nnUNetv2_train", dataset_id, configuration, "0", "-tr", self.trainer, "-p", self.plans]
        return command + (["-pretrained_weights", str(self.pretrained_weights)] if self.pretrained_weights else [])


def preprocess_dataset(
    dataset: int | str,
    configurations: Sequence[str] = (),
    *,
    plans_name: str | None = None,
    recipe: str | None = None,
    budget: Budget = Budget(),  # noqa: B008
    threads: int | None = None,
) -> PreprocessingResult:
    """Plan and preprocess a dataset as ``nnUNetv2_plan_and_preprocess`` does, keeping existing plans and current data.

    Args:
        dataset: The ID or the name of a dataset in ``nnUNet_raw``.
        configurations: The configurations to write, such as ``["3d_fullres"]``. By default, all that the plans have.
        plans_name: The name for new plans, or without ``recipe`` and ``budget`` that of existing ones.
        recipe: The paper whose spacing, window, patch and batch the plans follow, such as ``"tgunet"``.
        budget: Constraints on nnU-Net's plans, or on those of ``recipe``.
        threads: The number of cases in memory at a time. By default, one for each CPU core, and at most 8.

    Returns:
        The directory, the plans and the configurations that are ready for training.

    Raises:
        UserError: If an argument, a case or the splits are invalid, or if existing plans no longer fit the dataset.
    """
    if recipe is not None and recipe not in PAPERS:
        raise UserError(f"recipe is {recipe!r}, expected one of {', '.join(PAPERS)}.")
    if recipe and budget.planner:
        raise UserError(f"The recipe {recipe} sets the network itself. Omit the planner (-pl), or the recipe.")
    if budget.planner == "ExperimentPlanner":  # nnU-Net's default
        budget = replace(budget, planner=None)
    directory = PreprocessedDirectory(dataset, threads)
    request = budget.to_dict() | ({"recipe": recipe} if recipe else {})
    name = _resolve_plans_name(plans_name, request)
    if request and name not in KNOWN_PLANS:
        plans = _load_custom_plans(directory, name, recipe, budget, configurations)
    else:
        plans = _load_known_plans(directory, name)
    selected = select_configurations(plans, configurations)
    directory.preprocess_configurations(name, selected)
    trainer = budget.trainer or (f"{PAPERS[recipe].trainer}_paper" if recipe else PreprocessingResult.trainer)
    return PreprocessingResult(directory.path, name, selected, trainer)


def select_configurations(plans: Plans, requested: Sequence[str]) -> list[str]:
    """Return those of ``requested`` (by default all) that the plans have, each cascade after its first stage."""
    available = list(plans["configurations"])
    missing = ", ".join(name for name in requested if name not in available)
    selected = [name for name in requested or available if name in available]
    if not selected:
        raise UserError(f"{plans['plans_name']} has no {missing}. Give -c one of {', '.join(available)}.")
    if missing:
        logger.warning("Skipping %s: %s has only %s.", missing, plans["plans_name"], ", ".join(available))
    stages = [stage for name in selected for stage in (resolve_configuration(plans, name).get("previous_stage"), name)]
    return [name for name in dict.fromkeys(stages) if name and name in available]


def _resolve_plans_name(name: str | None, request: dict[str, Any]) -> str:
    name = name or next((known for known, meaning in KNOWN_PLANS.items() if meaning == request), None)
    if name is None:
        raise UserError(f"Plans with {request} differ from the default ones, so they need a name. Add -p NAME.")
    is_valid = re.fullmatch(r"[^\W_]{1,50}([_.-][^\W_]{1,50}){0,4}", name)
    if request and (not is_valid or f"{name.lower()}.json" in _RESERVED_FILES):
        raise UserError(f"Plans cannot be called {name!r}. Give -p letters and digits, joined by single _, . or -.")
    if request and KNOWN_PLANS.get(name, request) != request:
        raise UserError(f"The name {name} is reserved for the default plans of that name. Give -p another.")
    return name


def _load_known_plans(directory: PreprocessedDirectory, name: str) -> Plans:
    """Return plans that exist, or whose name determines how they are created."""

    def create_plans() -> Plans:
        if (request := KNOWN_PLANS.get(name)) is None:
            raise UserError(f"{directory.path} has no {name}.json. Check the name, or give the options for new plans.")
        if "recipe" not in request:
            return directory.run_planner(Budget(**request))
        default = _load_known_plans(directory, DEFAULT_PLANS)
        plans = create_recipe_plans(PAPERS[request["recipe"]].recipe, name, default, directory.fingerprint)
        return plans | {"nnunet_ext": request}

    return directory.load_or_create_plans(name, create_plans)


def _load_custom_plans(
    directory: PreprocessedDirectory, name: str, recipe: str | None, budget: Budget, requested: Sequence[str]
) -> Plans:
    """Return plans under a name that the user chose. They store the request, so that the name keeps one meaning."""
    request = {"budget": budget.to_dict(), "recipe": recipe}

    def create_plans() -> Plans:
        base = _load_recipe_plans(directory, recipe, name, budget.spacing) if recipe else directory.run_planner(budget)
        axis_counts = {key: len(resolve_configuration(base, key)["patch_size"]) for key in base["configurations"]}
        matching = [key for key, count in axis_counts.items() if not budget.patch or count == len(budget.patch)]
        selected = select_configurations(base, requested or matching)
        parents = [parent for key in selected if (parent := base["configurations"][key].get("inherits_from"))]
        required, dataset_json = list(dict.fromkeys([*parents, *selected])), directory.raw.dataset_json.content
        return create_constrained_plans(base, name, budget, required, dataset_json) | {"nnunet_ext": request}

    plans = directory.load_or_create_plans(name, create_plans)
    if plans.get("nnunet_ext") != request:
        raise UserError(
            f"{directory.path / name}.json was created with other options ({plans.get('nnunet_ext')}), and plans are "
            "never replaced. Give -p a new name, or omit the options to use the plans as they are."
        )
    return plans


def _load_recipe_plans(
    directory: PreprocessedDirectory, recipe: str, name: str, spacing: Sequence[float] | None
) -> Plans:
    """Return a recipe's plans, at ``spacing`` if it is given. With two values, the slice spacing stays the recipe's."""
    plans = _load_known_plans(directory, f"{DEFAULT_PLANS}_{recipe}")
    if spacing is None:
        return plans
    axes, configuration = plans["transpose_forward"], plans["configurations"][PAPERS[recipe].recipe.configuration]
    slice_spacing = [plans["original_median_spacing_after_transp"][0], *configuration["spacing"]][-3]
    z, y, x = [spacing[axis] for axis in axes] if len(spacing) == 3 else [slice_spacing, *spacing]
    modified = replace(PAPERS[recipe].recipe, spacing=(float(z), float(y), float(x)), whole_slices=False)
    return create_recipe_plans(modified, name, _load_known_plans(directory, DEFAULT_PLANS), directory.fingerprint)
