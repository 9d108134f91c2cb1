"""Runs a benchmark in one call, from the trainer names to the report."""

from collections.abc import Sequence

from nnunet_ext.benchmark.candidates import create_candidates, create_paper_candidates
from nnunet_ext.benchmark.local_executor import LocalExecutor
from nnunet_ext.benchmark.runner import BenchmarkOutcome, Executor, execute_plan
from nnunet_ext.benchmark.task_planner import BenchmarkOptions, BenchmarkPlan
from nnunet_ext.evaluation.settings import ReportSettings
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath


def run_benchmark(
    dataset: int | str,
    configuration: str | None = None,
    trainers: Sequence[str] = (),
    *,
    output: StrPath,
    paper: str | None = None,
    comparators: bool = False,
    stock: bool = False,
    plans: Sequence[str] = (),
    folds: Sequence[int | str] = (),
    seeds: int = 1,
    length: str | None = None,
    budget: Budget | None = None,
    pretrained_weights: StrPath | None = None,
    ensemble: bool = False,
    test: int | str | None = None,
    mirror: bool = True,
    npz: bool = False,
    device: str | None = None,
    gpus: int = 1,
    executor: Executor | None = None,
    dry_run: bool = False,
    dataset_json: StrPath | None = None,
    groups: StrPath | None = None,
    names: Sequence[str] = (),
    organs: Sequence[str] | None = None,
    metric: str = ReportSettings.metric,
    tolerance: float = ReportSettings.tolerance,
    threads: int | None = None,
) -> BenchmarkOutcome:
    """Train several models on the same folds, and write a report that compares each with the first.

    The plan is printed first. A repeated call resumes, and reuses every fold that is still current.

    Args:
        dataset: The dataset's ID or name.
        configuration: The configuration of the rows that name none, such as ``"3d_fullres"``.
        trainers: The rows, each as ``TRAINER``, ``TRAINER__PLANS`` or ``TRAINER__PLANS__CONFIGURATION``.
        output: The directory of the report and the logs.
        paper: A paper whose ablation table supplies the rows, in place of ``trainers`` and ``plans``.
        comparators: Add the other networks of the paper's tables.
        stock: Add default nnU-Net to the paper's table.
        plans: A row that names no plans is trained on each of these. The default is ``nnUNetPlans``.
        folds: The folds to train. By default all.
        seeds: The number of independent runs of each row.
        length: The training length of all rows, such as ``"200steps"`` or ``"50epochs"``.
        budget: Downscales the plans of all rows.
        pretrained_weights: The checkpoint from which the trainers with ``_finetune`` start.
        ensemble: Add a row with the mean of all rows' probabilities, which are saved for it.
        test: A second dataset to score, or ``dataset`` itself to score its test cases.
        mirror: Whether the predictions for ``test`` use mirroring.
        npz: Save the probabilities, by which FROC ranks its marks.
        device: ``"cuda"``, ``"cpu"`` or ``"mps"``. By default the best one available to each task.
        gpus: The number of GPUs for each training.
        executor: A ``nnunet_ext.benchmark.slurm_executor.SlurmExecutor``. By default, tasks run on this host.
        dry_run: Print the plan and stop. The outcome's failures are then the rows that cannot run.
        dataset_json: A ``dataset.json`` with the labels or regions to score.
        groups: A CSV file with the columns ``case`` and ``patient``, for the cases of the main report.
        names: The title of each row in the report.
        organs: The labels that are organs, each as ``ORGAN`` or ``ORGAN:LESION,...``. By default they are inferred.
        metric: The metric of the significance tests.
        tolerance: The tolerance of surface Dice, in millimeters.
        threads: The number of cases in memory at a time, in preprocessing and scoring.

    Returns:
        The summary of the report, and the error message of each row that failed. A failing row stops no other.

    Raises:
        UserError: If an argument or the dataset is invalid, or if scored cases would leak into training.
    """
    if paper and (plans or trainers):
        raise UserError(f"paper is {paper!r}, which sets the rows. Omit trainers (-tr) and plans (-p), or the paper.")
    if (comparators or stock) and not paper:
        raise UserError("comparators and stock are added to a paper's table. Set paper (--paper), or use -tr.")
    if paper:
        candidates = create_paper_candidates(paper, configuration, seeds, length, comparators=comparators, stock=stock)
    else:
        candidates = create_candidates(trainers, configuration, plans, seeds, length)
    options = BenchmarkOptions(
        folds,
        test,
        device,
        gpus,
        npz,
        mirror,
        dataset_json,
        groups,
        ReportSettings(metric, tolerance, threads, organs),
        pretrained_weights,
        budget or Budget(),
        names,
        paper,
        ensemble,
    )
    plan = BenchmarkPlan(dataset, candidates, output, options)
    executor = executor or LocalExecutor.for_device(device, gpus)
    print(*plan.describe(), f"Tasks run {executor}.", sep="\n", flush=True)
    return BenchmarkOutcome(None, plan.rejections) if dry_run else execute_plan(plan, executor)
