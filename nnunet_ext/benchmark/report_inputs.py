"""Builds the input of the report from a benchmark's finished runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import SimpleITK as sitk

from nnunet_ext.benchmark.candidates import Candidate
from nnunet_ext.benchmark.ensemble_task import EnsembleMember, EnsembleTask
from nnunet_ext.benchmark.methods_text import describe_setup, describe_training
from nnunet_ext.benchmark.resource_usage import read_costs, sum_costs
from nnunet_ext.benchmark.task_planner import ENSEMBLE_NAME, BenchmarkPlan
from nnunet_ext.evaluation.label_mapping import apply_label_mapping
from nnunet_ext.evaluation.report_inputs import ComparedModel, ReportInputs
from nnunet_ext.evaluation.settings import DEFAULT_COLUMNS
from nnunet_ext.formats.case_files import find_masks
from nnunet_ext.formats.fold_record import read_fold_record
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.formats.splits import find_leaked_cases
from nnunet_ext.imaging.geometry import align_to_reference, create_image_like, reorient_image
from nnunet_ext.inference.postprocessing import fill_holes, keep_largest_component
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.utils.errors import UserError, format_truncated_list


def collect_validation_results(plan: BenchmarkPlan, candidate: Candidate) -> ComparedModel:
    """Return the candidate's validation masks and costs. Reject a fold that is not current."""
    runs: dict[str, dict[str, Path]] = {run: {} for run in candidate.runs}
    for run, masks in runs.items():
        for task in plan.training_tasks[run]:
            validated = find_masks(task.target / "validation")
            if differing := format_truncated_list(
                sorted(validated.keys() ^ set(plan.dataset.get_cases(task.fold, "val")))
            ):
                raise UserError(
                    f"{task.target} was not validated on the current cases of fold {task.fold} ({differing} differ). "
                    "Restore the splits_final.json that it was trained with, or move that directory."
                )
            masks.update(validated)
    plan.validate_folds(candidate)  # Again, since the inputs may have changed during days of training.
    directories = [task.target for task in plan.get_training_tasks(candidate)]
    for provenance in filter(None, map(plan.dataset.get_fold_provenance, directories)):
        provenance.adopt_trainer()  # So that a later edit is detected even if the training recorded no code.
    cost, curves = read_costs(directories)
    adjustments = dict.fromkeys(runs, [_postprocess_mask] * candidate.postprocessing)
    return ComparedModel(
        candidate.name, runs, cost, curves, plan.titles[candidate.name], candidate.modules, adjustments
    )


def collect_test_results(plan: BenchmarkPlan, model: ComparedModel) -> ComparedModel:
    """Return ``model`` with its masks of the test set in place of its validation masks."""
    runs: dict[str, dict[str, Path]] = {run: {} for run in model.runs}
    for run, masks in runs.items():
        for task in plan.prediction_tasks[run]:
            masks.update(task.find_masks())
    return replace(model, runs=runs)


def create_ensemble(
    plan: BenchmarkPlan, models: Sequence[ComparedModel], is_test: bool
) -> tuple[ComparedModel, dict[str, EnsembleTask]]:
    """Return the ensemble's row, still without masks, and a task for each run: the mean of the models' nth runs."""
    tasks, subset = {}, plan.test.name if is_test and plan.test else "validation"
    for index, runs in enumerate(zip(*(model.runs for model in models), strict=True), 1):
        name = ENSEMBLE_NAME + f"_seed{index}" * (len(models[0].runs) > 1)
        directories = [plan.training_tasks[run][0].model_directory for run in runs]
        members = tuple(
            EnsembleMember(dict(model.runs[run]), plan.dataset.is_reoriented(directory))
            for model, run, directory in zip(models, runs, directories, strict=True)
        )
        key = compute_json_digest([sorted(path.name for path in directories), plan.folds, plan.options.mirror])[:8]
        directory = plan.dataset.results_directory / "ensembles" / f"benchmark_{key}" / subset
        arguments = directory, members, plan.dataset.dataset_json, plan.options.npz
        tasks[name] = EnsembleTask(f"{name}.{subset}", plan.log_directory, *arguments)
    cost = sum_costs([model.cost for model in models if model.cost])
    return ComparedModel(ENSEMBLE_NAME, {}, cost, title=plan.titles[ENSEMBLE_NAME], is_ensemble=True), tasks


def build_report_inputs(
    plan: BenchmarkPlan, models: Sequence[ComparedModel], failures: Mapping[str, str], is_test: bool
) -> ReportInputs:
    """Describe the report on the test set, or on the validation cases of the folds."""
    candidates = [row for row in plan.candidates if row.name not in failures]
    directories = {row.name: [task.target for task in plan.get_training_tasks(row)] for row in candidates}
    rows = [(model, directories[model.name]) for model in models if not model.is_ensemble]
    downscaling, setup = list(_describe_downscaling(plan, models[0])), describe_setup(plan.dataset, rows)
    notes = [*downscaling, *_collect_notes(plan, candidates, failures)]
    training = [describe_training(plan.dataset, plan.folds, rows), setup, *_describe_treatments(plan, candidates)]
    if models[-1].is_ensemble:
        training.append(f"{models[-1].title} is the mean of the other {len(rows)} models' probabilities.")
    if is_test and plan.test:
        dataset, cases, title = plan.test, plan.test_cases, f"{plan.test.name}, by models trained on {plan.title}"
        training.append(
            f"The models were tested on {dataset.name}, each case by the ensemble of the folds that had not trained on "
            f"it{'' if plan.options.mirror else ', without mirroring'}."
        )
        if plan.test_label_mapping:
            notes.append(f"{dataset.name} has different label values, so the labels are matched by name.")
            remap = partial(apply_label_mapping, plan.test_label_mapping)
            models = [
                replace(m, adjustments={run: [*m.adjustments.get(run, ()), remap] for run in m.runs}) for m in models
            ]
    else:
        dataset, cases, title = plan.dataset, sorted(plan.validation_cases), plan.title
        training.append("Each case was predicted by the fold that held it out.")
        splits = (dataset.splits[int(fold)] for fold in plan.folds)
        if leaked := format_truncated_list(c for split in splits for c in find_leaked_cases(split, dataset.patients)):
            notes.append(
                f"Scores are optimistically biased: the folds that validate on {leaked} trained on those patients."
            )
    record = read_fold_record(rows[0][1][0])
    return ReportInputs(
        title + " (downscaled)" * bool(downscaling),
        {case: dataset.masks[case] for case in cases},
        models,
        plan.labels or dataset.dataset_json.labels,
        dataset.patients,
        {case: dataset.images[case][0] for case in cases if case in dataset.images},
        dataset.annotations,
        notes,
        plan.assignment.excluded_cases if is_test else {},
        plan.shared,
        " ".join(filter(None, training)),
        PAPERS[plan.options.paper].metrics if plan.options.paper else DEFAULT_COLUMNS,
        setup,
        record.facts.label_profiles if record else None,
    )


def _describe_downscaling(plan: BenchmarkPlan, baseline: ComparedModel) -> Iterator[str]:
    parts = [f"its plans ({' '.join(flags)})"] if (flags := plan.options.budget.to_argv()) else []
    paper, steps = PAPERS.get(plan.options.paper or ""), baseline.cost and baseline.cost.steps
    if paper and steps and steps < paper.steps:
        parts.append(f"its length ({steps:,} of the paper's {paper.steps:,} steps)")
    if parts:
        yield f"This benchmark was downscaled in {' and '.join(parts)}, so it says little about the full-size methods."


def _collect_notes(plan: BenchmarkPlan, rows: Sequence[Candidate], failures: Mapping[str, str]) -> Iterator[str]:
    # An error message may contain this host's paths, and a report is made to be shared.
    yield from (f"{plan.titles[name]} failed and is omitted. The command's output has the error." for name in failures)
    if plan.candidates[0].name in failures:
        yield f"The baseline is therefore {plan.titles[rows[0].name]}."
    for caveat, names in plan.caveats.items():
        if titles := [plan.titles[row.name] for row in rows if row.name in names]:
            yield caveat.format(", ".join(titles))
    paper = PAPERS.get(plan.options.paper or "")
    if paper and paper.unavailable and any(f"_{paper.name}_paper" in row.model.trainer for row in rows):
        yield f"The paper also compares with {', '.join(paper.unavailable)}, which this table lacks."


def _describe_treatments(plan: BenchmarkPlan, rows: Sequence[Candidate]) -> Iterator[str]:
    def join_titles(selected: Sequence[Candidate]) -> str:
        return "all models" if len(selected) == len(rows) else ", ".join(plan.titles[row.name] for row in selected)

    if selected := [row for row in rows if row.is_finetuned]:
        yield f"Training started from pretrained weights for {join_titles(selected)}."
    if selected := [row for row in rows if row.postprocessing]:
        yield f"For {join_titles(selected)}, a mask kept its largest component, whose holes were filled slice by slice."


def _postprocess_mask(mask: sitk.Image) -> sitk.Image:
    """Apply MSFA-Net's post-processing."""
    reoriented = reorient_image(mask)
    array = sitk.GetArrayFromImage(reoriented)
    volume = array.reshape(-1, *array.shape[-2:])
    keep_largest_component(volume, range(1, int(volume.max()) + 1), connectivity=6)
    fill_holes(volume)
    return align_to_reference(create_image_like(array, reoriented), mask)
