"""Scores the models, and writes ``report.html``, ``summary.json``, ``metrics.csv``, ``table.tex`` and ``figures``."""

import base64
import math
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
from markupsafe import Markup

from nnunet_ext.evaluation.case_evaluation import evaluate_cases
from nnunet_ext.evaluation.metrics.lesions import SIZE_LIMITS_MM
from nnunet_ext.evaluation.report import formatting
from nnunet_ext.evaluation.report.latex import render_latex_table
from nnunet_ext.evaluation.report.output_directory import replace_report
from nnunet_ext.evaluation.report.plots import draw_plots
from nnunet_ext.evaluation.report_inputs import ReportInputs
from nnunet_ext.evaluation.settings import COLUMNS, METRICS, ReportSettings
from nnunet_ext.evaluation.summary import Summary, build_summary
from nnunet_ext.utils.files import write_csv


def write_report(inputs: ReportInputs, output: Path, settings: ReportSettings) -> Summary:
    """Write the report once all of it is computed. A previous report in ``output`` is replaced."""
    results = evaluate_cases(inputs, settings)
    summary = build_summary(inputs, results, settings)
    figures = draw_plots(inputs, results, summary)
    texts = {"table.tex": render_latex_table(summary), "report.html": _render_page(inputs, summary, figures)}
    rows = [
        {"model": run, "case": case, "label": label} | {k: "" if math.isnan(v) else v for k, v in scores[label].items()}
        for run, cases in results.scores.items()
        for case, scores in cases.items()
        for label in results.names
    ]

    def write_files(directory: Path) -> None:
        write_csv(directory / "metrics.csv", list(rows[0]), rows)
        for name, text in texts.items():
            (directory / name).write_text(text, encoding="utf-8", errors="replace")
        for name, content in figures.items():
            (directory / "figures" / name).write_bytes(content)

    replace_report(output, summary, write_files)
    return summary


def _render_page(inputs: ReportInputs, summary: Summary, figures: Mapping[str, bytes]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: value for name, value in vars(formatting).items() if name.startswith("format_")})
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["breakable"] = lambda name: Markup("<wbr>").join(re.split(r"(?<=[_/])", name))
    return environment.get_template("report.html.j2").render(
        summary,
        metrics=METRICS,
        score_columns={key: COLUMNS[key] for key in ("dice", "global_dice", *summary["columns"], summary["metric"])},
        lesion_labels={key: name for key, name in summary["labels"].items() if name not in summary["organs"]},
        size_limits=SIZE_LIMITS_MM,
        plots={name.removesuffix(".svg"): content for name, content in figures.items() if name.endswith(".svg")},
        by_label={(entry["model"], entry["label"]): entry for entry in summary["comparisons"]},
        has_images=bool(inputs.images),
    )
