"""The task that plans and preprocesses one configuration."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.tasks import Task
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.preprocessing.dataset import KNOWN_PLANS, preprocess_dataset
from nnunet_ext.utils.errors import UserError


@dataclass(frozen=True)
class PreprocessingTask(Task):
    """``budget`` downscales the plans named ``base_plans``."""

    dataset: BenchmarkDataset
    base_plans: str
    budget: Budget
    configuration: str
    threads: int | None
    uses_gpu = False

    @property
    def plans(self) -> str:
        return derive_plans_name(self.base_plans, self.budget, self.configuration)

    @property
    def target(self) -> Path:
        return self.dataset.preprocessed_directory / f"{self.plans}_{self.configuration}"

    def is_done(self) -> bool:
        return self.dataset.is_preprocessed(self.plans, self.configuration)

    def run(self) -> None:
        request = KNOWN_PLANS[self.base_plans] | self.budget.to_dict() if self.budget.to_dict() else {}
        recipe = request.pop("recipe", None)
        options = {"plans_name": self.plans, "recipe": recipe, "budget": Budget(**request), "threads": self.threads}
        preprocess_dataset(self.dataset.name, [self.configuration], **options)


def derive_plans_name(base_plans: str, budget: Budget, configuration: str) -> str:
    """Give downscaled plans a separate name, so that their models are never mistaken for those of full size."""
    if not budget.to_dict():
        return base_plans
    if base_plans not in KNOWN_PLANS:
        raise UserError(
            f"The plans {base_plans} cannot be downscaled with {' '.join(budget.to_argv())}: expected nnU-Net's plans "
            "or a paper's. Remove those options, or choose other plans."
        )
    return f"{base_plans}_shrunk{compute_json_digest([budget.to_dict(), configuration])[:6]}"
