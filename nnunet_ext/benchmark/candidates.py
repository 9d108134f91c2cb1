"""The rows of a benchmark: each is a trainer with its plans, configuration and seeds. The first is the baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.trainers.name_parser import PREFIX, TrainerName, split_suffixes
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.upstream.planner import DEFAULT_PLANS
from nnunet_ext.utils.errors import UserError


@dataclass(frozen=True)
class Candidate:
    """A row of the report.

    Attributes:
        name: Its key in the report: the trainer, with the plans and configuration if the rows differ in those.
        model: Its trainer, without the seeds of the runs, and its plans and configuration.
        trainers: The trainer of each independent run, keyed by the run's name in the report.
        modules: The check marks of a paper's ablation table.
        postprocessing: Whether MSFA-Net's post-processing is applied to the masks before scoring.
    """

    name: str
    model: ModelName
    trainers: dict[str, str]
    modules: Mapping[str, bool] = field(default_factory=dict)
    postprocessing: bool = False

    @property
    def runs(self) -> dict[str, ModelName]:
        return {run: self.model._replace(trainer=trainer) for run, trainer in self.trainers.items()}

    @property
    def is_finetuned(self) -> bool:
        return split_suffixes(self.model.trainer).finetune


def create_candidates(
    rows: Sequence[str],
    configuration: str | None = None,
    plans: Sequence[str] = (),
    seeds: int = 1,
    length: str | None = None,
) -> list[Candidate]:
    """Resolve ``rows`` of the form ``TRAINER[__PLANS[__CONFIGURATION]]``.

    A row without plans is repeated for each of ``plans``. ``length``, such as ``"200steps"``, replaces every trainer's.
    """
    if seeds < 1:
        raise UserError(f"seeds (--seeds) is {seeds}, expected 1 or more.")
    requested = [ModelName.parse(row) for row in rows]
    models = dict.fromkeys(
        ModelName(_set_length(row.trainer, length), row.plans or plans_name, row.configuration or configuration or "")
        for plans_name in plans or [DEFAULT_PLANS]
        for row in requested
    )
    for model in models:
        if not model.configuration:
            raise UserError(f"{model.trainer} has no configuration. Set configuration (-c), such as 3d_fullres or 2d.")
        if invalid := [part for part in model if not part or Path(part).name != part or "__" in part]:
            raise UserError(f"{invalid[0]!r} is not a valid part of TRAINER__PLANS__CONFIGURATION. Pass a bare name.")
    shows_configuration = len({model.configuration for model in models}) > 1
    shows_plans = shows_configuration or len({model.plans for model in models}) > 1
    candidates = []
    for model in models:
        name = ModelName(model.trainer, model.plans * shows_plans, model.configuration * shows_configuration)
        trainers = {str(name._replace(trainer=trainer)): trainer for trainer in _add_seeds(model.trainer, seeds)}
        candidates.append(Candidate(str(name), model, trainers))
    return candidates


def create_paper_candidates(
    paper: str,
    configuration: str | None = None,
    seeds: int = 1,
    length: str | None = None,
    *,
    comparators: bool = False,
    stock: bool = False,
) -> list[Candidate]:
    """Return a paper's table: each variant with the paper's schedule, on the plans of its recipe.

    ``comparators`` adds the other networks of its tables, trained in the same way, and ``stock`` adds default nnU-Net.
    """
    if paper not in PAPERS:
        raise UserError(f"paper (--paper) is {paper!r}, expected one of {', '.join(PAPERS)}.")
    entry, candidates = PAPERS[paper], []
    configuration = configuration or entry.recipe.configuration
    rows = {
        TrainerName(entry.name, variant, paper=True): entry.get_enabled_modules(variant)
        for variant in (*entry.rows, None)
    }
    rows |= {TrainerName(network, entry.name, paper=True): {} for network in entry.comparators if comparators}
    for trainer, modules in rows.items():
        (row,) = create_candidates([str(trainer)], configuration, [f"{DEFAULT_PLANS}_{paper}"], seeds, length)
        candidates.append(replace(row, modules=modules, postprocessing=entry.postprocessing))
    return candidates + create_candidates([PREFIX] * stock, configuration, seeds=seeds, length=length)


def _set_length(trainer: str, length: str | None) -> str:
    if not length:
        return trainer
    parsed = split_suffixes(f"{PREFIX}_{length}")
    if f"{parsed.length}{parsed.unit}" != length:
        raise UserError(f"length (--length) is {length!r}, expected a value like 200steps or 50epochs.")
    return str(replace(split_suffixes(trainer), length=parsed.length, unit=parsed.unit))


def _add_seeds(trainer: str, seeds: int) -> list[str]:
    if seeds == 1:
        return [trainer]
    if (parsed := split_suffixes(trainer)).seed is not None:
        raise UserError(f"seeds (--seeds) is {seeds}, but {trainer} already has a seed. Remove one of the two.")
    return [str(replace(parsed, seed=seed)) for seed in range(1, seeds + 1)]
