"""Plans the tasks of a benchmark, and validates them before any starts."""

import importlib.util
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nnunet_ext.benchmark.candidates import Candidate
from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.fold_validation import validate_cascade, validate_run
from nnunet_ext.benchmark.leakage import CaseAssignment, assign_cases, validate_pretrained_weights
from nnunet_ext.benchmark.prediction_task import PredictionTask
from nnunet_ext.benchmark.preprocessing_task import PreprocessingTask, derive_plans_name
from nnunet_ext.benchmark.training_task import TrainingTask
from nnunet_ext.evaluation.display_names import derive_titles
from nnunet_ext.evaluation.label_mapping import build_label_mapping, find_unmatched_names
from nnunet_ext.evaluation.report.output_directory import validate_report_directory
from nnunet_ext.evaluation.settings import ReportSettings
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import ALL_FOLD
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.patient_groups import read_groups
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.plans import resolve_configuration
from nnunet_ext.formats.splits import validate_no_leakage
from nnunet_ext.imaging.lesions import resolve_organs
from nnunet_ext.preprocessing.dataset import KNOWN_PLANS
from nnunet_ext.trainers.name_parser import PREFIX, parse_trainer_name
from nnunet_ext.trainers.papers import COMPARATORS
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path

ENSEMBLE_NAME = "ensemble"


@dataclass(frozen=True)
class BenchmarkOptions:
    """The arguments of ``run_benchmark`` that apply to all rows. They are documented there."""

    folds: Sequence[int | str] = ()
    test: int | str | None = None
    device: str | None = None
    gpus: int = 1
    npz: bool = False
    mirror: bool = True
    dataset_json: StrPath | None = None
    groups: StrPath | None = None
    report: ReportSettings = field(default_factory=ReportSettings)
    pretrained_weights: StrPath | None = None
    budget: Budget = field(default_factory=Budget)
    names: Sequence[str] = ()
    paper: str | None = None
    ensemble: bool = False


class BenchmarkPlan:
    """The tasks of a benchmark.

    Attributes:
        preprocessing_tasks: Keyed by plans name and configuration.
        training_tasks: Keyed by run, like ``prediction_tasks``.
        rejections: The error message of each candidate that cannot run.
        caveats: For each note, a format string, the candidates to which it applies.
        titles: The title of each candidate in the report.
    """

    def __init__(
        self, dataset: int | str, candidates: Sequence[Candidate], output: StrPath, options: BenchmarkOptions
    ) -> None:
        self.dataset, self.output, self.options = BenchmarkDataset(dataset), expand_path(output), options
        self.log_directory = self.output.resolve() / "logs"
        self.test = None if options.test is None else BenchmarkDataset(options.test)
        if self.test and self.test.name == self.dataset.name:
            self.test = BenchmarkDataset(dataset, test_cases=True)
        self.labels = DatasetJson.read(expand_path(options.dataset_json)).labels if options.dataset_json else None
        self.test_label_mapping = self._match_test_labels(self.test) if self.test else {}
        self._select_cases()
        self._weights = expand_path(options.pretrained_weights).resolve() if options.pretrained_weights else None
        self._validate_options(candidates)
        configurations = list(dict.fromkeys(row.model.configuration for row in candidates))
        self.title = f"{self.dataset.name}, {' and '.join(configurations)}, fold {', '.join(self.folds)}"
        models = [row.model if configurations[1:] else row.model._replace(configuration="") for row in candidates]
        titles, self.shared = derive_titles(models, options.names)
        self.titles = {row.name: title for row, title in zip(candidates, titles, strict=True)}
        self.titles[ENSEMBLE_NAME] = "Ensemble"

        self.candidates: list[Candidate] = []
        self.preprocessing_tasks: dict[tuple[str, str], PreprocessingTask] = {}
        self.training_tasks: dict[str, list[TrainingTask]] = {}
        self.prediction_tasks: dict[str, list[PredictionTask]] = {}
        self.rejections: dict[str, str] = {}
        self.caveats: dict[str, set[str]] = defaultdict(set)
        for candidate in candidates:
            self._add_candidate(candidate)

    def get_training_tasks(self, candidate: Candidate) -> list[TrainingTask]:
        return [task for run in candidate.runs for task in self.training_tasks[run]]

    def validate_folds(self, candidate: Candidate) -> None:
        """Reject the candidate if a fold is not current, and collect the caveats about those that are."""
        for run in candidate.runs:
            for caveat in validate_run(self.dataset, self.training_tasks[run]):
                self.caveats[caveat].add(candidate.name)

    def describe(self) -> Iterator[str]:
        yield f"{self.title}. The first row is the baseline."
        yield from (f"  preprocess {' '.join(key)}" for key, t in self.preprocessing_tasks.items() if not t.is_done())
        for candidate in self.candidates:
            if candidate.name in self.rejections:
                yield f"  {candidate.name} cannot run: {self.rejections[candidate.name]}"
                continue
            for run in candidate.runs:
                states = [f"fold {task.fold} {task.state}" for task in self.training_tasks[run]]
                if self.test:
                    states.append("test done" if all(task.is_done() for task in self.prediction_tasks[run]) else "test")
                yield f"  {run}: {', '.join(states)}"
        if self.options.ensemble:
            yield f"  {ENSEMBLE_NAME}: the mean of the rows"
        if self.test:
            yield f"  test on {len(self.test_cases)} of the {len(self.test.masks)} cases of {self.test.name}"
            yield from (f"    {case}: {reason}" for case, reason in self.assignment.excluded_cases.items())

    def _select_cases(self) -> None:
        """Set the folds, and the cases of both reports. ``groups`` describes the dataset of the main report."""
        dataset, test = self.dataset, self.test
        groups = expand_path(self.options.groups) if self.options.groups else None
        if groups and not test and not dataset.splits_file:  # New folds follow the groups.
            dataset.patients = read_groups(groups, dataset.masks)
        available = list(map(str, range(len(dataset.splits))))
        self.folds = sorted(set(map(str, self.options.folds)), key=lambda fold: (len(fold), fold)) or available
        if (unknown := [f for f in self.folds if f not in available]) and not (test and self.folds == [ALL_FOLD]):
            raise UserError(
                f"{dataset.name} has no fold {unknown[0]} to validate on. Expected folds (-f) from "
                f"{', '.join(available)}, or only 'all' together with a test set."
            )
        self.validation_cases = [case for f in self.folds if f != ALL_FOLD for case in dataset.get_cases(f, "val")]
        if repeated := format_truncated_list(case for case, n in Counter(self.validation_cases).items() if n > 1):
            raise UserError(f"Several of the folds {', '.join(self.folds)} validate on {repeated}. Choose others (-f).")
        self.assignment = assign_cases(dataset, test, self.folds) if test else CaseAssignment({}, {})
        self.test_cases = sorted(case for cases in self.assignment.cases.values() for case in cases)
        if test and not self.test_cases:
            case, reason = next(iter(self.assignment.excluded_cases.items()))
            raise UserError(
                f"Fold {', '.join(self.folds)} trained on every case of {test.name}, such as {case}: {reason} "
                "Train without them (convert lits --without-ircadb), or choose other folds."
            )
        if groups:
            scored = test or dataset
            scored.patients = read_groups(groups, self.test_cases or self.validation_cases, scored.masks)
            if not test and dataset.splits_file:
                validate_no_leakage(dataset.splits, dataset.patients, dataset.splits_file)

    def _validate_options(self, candidates: Sequence[Candidate]) -> None:
        options = self.options
        validate_report_directory(self.output)
        resolve_organs(
            (self.labels or (self.test or self.dataset).dataset_json.labels).structures, organs=options.report.organs
        )
        if len(candidates) < (minimum := 1 + options.ensemble):
            raise UserError(f"trainers (-tr) has {len(candidates)} distinct rows, expected at least {minimum}.")
        if options.gpus < 1:
            raise UserError(f"gpus (-num_gpus) is {options.gpus}, expected 1 or more.")
        if not options.mirror and not self.test:
            raise UserError(
                "mirror=False (--disable_tta) applies only to a test set: nnUNetv2_train has no such option for its "
                "validation. Omit it, or use trainers whose names have _NoMirroring."
            )
        if self._weights:
            if not self._weights.is_file():
                raise UserError(f"pretrained_weights is {self._weights}, which is not a file. Expected a checkpoint.")
            if not any(candidate.is_finetuned for candidate in candidates):
                raise UserError("pretrained_weights is set, but no trainer would use it. Add _finetune to a name.")
            validate_pretrained_weights(self._weights, self.dataset, self.validation_cases)
            if self.test:
                validate_pretrained_weights(self._weights, self.test, self.test_cases)

    def _match_test_labels(self, test: BenchmarkDataset) -> dict[int, int]:
        """Map the models' label values to the test set's, if they differ. Reject other channels or structures."""
        if not test.images:
            raise UserError(
                f"{test.directory} has no test cases. A second dataset needs its scans in nnUNet_raw, and a dataset's "
                "own test cases need masks in labelsTs."
            )
        trained, tested = self.dataset.dataset_json, test.dataset_json
        expected, actual = ([name.casefold() for name in side.channels] for side in (trained, tested))
        without_lungs = [name for index, name in enumerate(expected) if index != trained.lung_mask_channel]
        if actual not in (expected, without_lungs):  # predict computes the lung mask
            raise UserError(
                f"{test.name} has other channels ({', '.join(tested.channels)}) than {self.dataset.name} "
                f"({', '.join(trained.channels)}). If only their names differ, use the same ones in dataset.json."
            )
        if mapping := build_label_mapping(trained.labels, tested.labels):
            return mapping
        unmatched = format_truncated_list(find_unmatched_names(trained.labels, tested.labels))
        if not self.labels and (
            unmatched or set(trained.labels.regions.values()) != set(tested.labels.regions.values())
        ):
            raise UserError(
                f"{test.name} has other labels than {self.dataset.name}{f' ({unmatched})' if unmatched else ''}. Use "
                "the same names and values, or set the values to score in dataset_json (-djfile)."
            )
        return {}

    def _add_candidate(self, requested: Candidate) -> None:
        options, (_, base_plans, configuration) = self.options, requested.model
        plans = derive_plans_name(base_plans, options.budget, configuration)
        self.candidates.append(candidate := replace(requested, model=requested.model._replace(plans=plans)))
        for run, model in candidate.runs.items():
            self._add_run(run, model, self._weights if candidate.is_finetuned else None)
        if self.assignment.excluded_cases and self._find_previous_stage(candidate.model):
            raise UserError(
                "A cascade's first stage predicts with all its folds, which trained on "
                f"{format_truncated_list(self.assignment.excluded_cases)}. Test another configuration, or train "
                "without those cases."
            )
        try:
            self.validate_folds(candidate)
            if not all(task.is_done() for task in self.get_training_tasks(candidate)):
                self._validate_prerequisites(candidate, base_plans)
                arguments = self.dataset, base_plans, options.budget, configuration, options.report.threads
                task = PreprocessingTask(f"preprocess.{plans}_{configuration}", self.log_directory, *arguments)
                self.preprocessing_tasks[plans, configuration] = task
        except UserError as error:
            self.rejections[candidate.name] = str(error)

    def _add_run(self, run: str, model: ModelName, weights: Path | None) -> None:
        options, logs, directory = self.options, self.log_directory, self.dataset.results_directory / str(model)
        npz, device = options.npz or options.ensemble, options.device
        self.training_tasks[run] = [
            TrainingTask(f"{run}.fold_{fold}", logs, directory, fold, options.gpus, npz, weights, device=device)
            for fold in self.folds
        ]
        self.prediction_tasks[run] = []
        for folds, cases in self.assignment.cases.items():
            assert self.test
            name, images = f"{run}.test_{'_'.join(folds)}", {case: self.test.images[case] for case in cases}
            task = PredictionTask(
                name, logs, directory, folds, self.test.name, images, options.mirror, npz, device=device
            )
            self.prediction_tasks[run].append(task)

    def _find_previous_stage(self, model: ModelName) -> str | None:
        plans = self.dataset.load_model_plans(self.dataset.results_directory / str(model))
        return resolve_configuration(plans, model.configuration).get("previous_stage") if plans else None

    def _validate_prerequisites(self, candidate: Candidate, base_plans: str) -> None:
        """Reject a candidate whose training is known to fail."""
        model, plans = candidate.model, self.dataset.load_plans(candidate.model.plans)
        if not plans and base_plans not in KNOWN_PLANS:
            raise UserError(
                f"There is no {model.plans}.json in {self.dataset.preprocessed_directory}. Run its planner."
            )
        if plans and model.configuration not in plans["configurations"]:
            expected = ", ".join(plans["configurations"])
            raise UserError(f"{model.plans} has no configuration {model.configuration}, expected one of {expected}.")
        if stage := self._find_previous_stage(model):
            for run in candidate.runs.values():
                validate_cascade(self.dataset, run._replace(configuration=stage), model.configuration)
        is_starting = any(task.state == "train" for task in self.get_training_tasks(candidate))
        if candidate.is_finetuned and is_starting and not self._weights:
            raise UserError("It has no weights to start from. Set pretrained_weights (-pretrained_weights).")
        _validate_trainer(next(iter(candidate.trainers.values())))


def _validate_trainer(trainer: str) -> None:
    if parsed := parse_trainer_name(trainer):
        if "MONAI" in COMPARATORS.get(parsed.network, "") and not importlib.util.find_spec("monai"):
            raise UserError(f"{trainer} needs MONAI. Install it: pip install monai")
    elif trainer != PREFIX:
        from nnunet_ext.trainers.registry import find_trainer

        find_trainer(trainer)
