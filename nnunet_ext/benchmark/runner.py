"""Executes a plan: preprocess, train, validate, test and report. Files on disk are the only state."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from nnunet_ext.benchmark.report_inputs import (
    build_report_inputs,
    collect_test_results,
    collect_validation_results,
    create_ensemble,
)
from nnunet_ext.benchmark.task_planner import ENSEMBLE_NAME, BenchmarkPlan
from nnunet_ext.benchmark.tasks import Task
from nnunet_ext.evaluation.report.writer import write_report
from nnunet_ext.evaluation.report_inputs import ComparedModel
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.utils.errors import UserError

logger = logging.getLogger(__name__)


class Executor(Protocol):
    """``LocalExecutor`` or ``SlurmExecutor``."""

    def run(self, tasks: Sequence[Task]) -> Iterator[Task]: ...


@dataclass(frozen=True)
class BenchmarkOutcome:
    """The result of ``run_benchmark``.

    Attributes:
        summary: The content of ``summary.json``, or None if no row finished.
        failures: The error message of each row that did not finish.
    """

    summary: Summary | None
    failures: dict[str, str]


def execute_plan(plan: BenchmarkPlan, executor: Executor) -> BenchmarkOutcome:
    """Run the pending tasks, and report on every candidate that finished.

    With a test set, the main report is on that, and the one on the folds is in the subdirectory ``validation``.
    """
    failures = dict(plan.rejections)

    def run_tasks(tasks: Mapping[str, Sequence[Task]]) -> None:
        failures.update(_run_tasks(executor, {row: tasks[row] for row in tasks if row not in failures}))

    def report_models(models: list[ComparedModel], is_test: bool) -> Summary:
        if plan.options.ensemble and len(models) > 1:
            ensemble, tasks = create_ensemble(plan, models, is_test)
            run_tasks({ENSEMBLE_NAME: list(tasks.values())})
            if ENSEMBLE_NAME not in failures:
                models = [*models, replace(ensemble, runs={run: task.find_masks() for run, task in tasks.items()})]
        output = plan.output / "validation" if plan.test and not is_test else plan.output
        return write_report(build_report_inputs(plan, models, failures, is_test), output, plan.options.report)

    if len(failures) < len(plan.candidates):
        plan.dataset.save_splits()
    for key, task in plan.preprocessing_tasks.items():  # One at a time, since they share the fingerprint and the masks.
        run_tasks({row.name: [task] for row in plan.candidates if row.model[1:] == key})
    run_tasks({row.name: plan.get_training_tasks(row) for row in plan.candidates})

    plan.dataset.reload_raw_index()
    models = []
    for row in (row for row in plan.candidates if row.name not in failures):
        try:
            models.append(collect_validation_results(plan, row))
        except UserError as error:
            failures[row.name] = str(error)
    summary = report_models(models, is_test=False) if models and plan.validation_cases else None
    if plan.test:
        run_tasks({model.name: [task for run in model.runs for task in plan.prediction_tasks[run]] for model in models})
        models = [collect_test_results(plan, model) for model in models if model.name not in failures]
        summary = report_models(models, is_test=True) if models else None
    return BenchmarkOutcome(summary, failures)


def _run_tasks(executor: Executor, tasks: Mapping[str, Sequence[Task]]) -> dict[str, str]:
    """Run the pending tasks of all rows, and return the first error message of each row with a failed task."""
    distinct = {task.name: task for row_tasks in tasks.values() for task in row_tasks}
    pending, errors = [task for task in distinct.values() if not task.is_done()], {}
    for index, task in enumerate(executor.run(pending), 1):
        if task.is_done():
            logger.info("Finished %s (%d/%d).", task.name, index, len(pending))
        else:
            errors[task.name] = f"{task.name}: {task.read_error()} (log: {task.log_path})"
            logger.error("Failed (%d/%d): %s", index, len(pending), errors[task.name])
    return {row: errors[task.name] for row in tasks for task in reversed(tasks[row]) if task.name in errors}
