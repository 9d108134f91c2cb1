"""``nnunet-ext evaluate``, and the options and output that ``benchmark`` shares with it."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_ext.cli import Commands
from nnunet_ext.cli.organs_option import add_organs_option
from nnunet_ext.evaluation.report.formatting import format_summary_lines
from nnunet_ext.evaluation.settings import METRICS, ReportSettings


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="score predicted masks, and test which differences are significant",
        description="Score directories of predicted masks, compare each with the first, and write a report.",
    )
    parser.add_argument("reference", type=Path, metavar="REFERENCE_DIR", help="the directory of reference masks")
    parser.add_argument(
        "predictions",
        type=Path,
        nargs="+",
        metavar="PREDICTION_DIR",
        help="a directory of masks, or an nnU-Net model or fold directory; the first is the baseline",
    )
    add_report_options(parser)
    parser.add_argument("--images", type=Path, metavar="DIR", help="the scans, to show behind the contours")
    parser.add_argument("--annotations", type=Path, metavar="CSV", help="nodules in LUNA16's format, for FROC")
    parser.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="each N consecutive directories are runs of one model"
    )
    parser.set_defaults(run=run)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", dest="output", type=Path, required=True, metavar="DIR", help="the output directory of the report")
    add("-djfile", type=Path, metavar="FILE", help="a dataset.json with the labels or regions to score")
    add("--groups", type=Path, metavar="CSV", help="columns case,patient: which cases share a patient")
    add("--names", nargs="+", default=(), metavar="NAME", help="the title of each model in the report, in order")
    add(
        "--metric",
        choices=METRICS,
        default=ReportSettings.metric,
        metavar="NAME",
        help="the metric of the significance tests: %(choices)s (default: %(default)s)",
    )
    add(
        "--tolerance",
        type=float,
        default=ReportSettings.tolerance,
        metavar="MM",
        help="the tolerance of surface Dice (default: %(default)s)",
    )
    add("-np", type=int, metavar="N", help="cases in memory at a time (default: one for each core, at most 4)")
    add_organs_option(parser)


def get_report_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "dataset_json": arguments.djfile,
        "groups": arguments.groups,
        "names": arguments.names,
        "organs": arguments.organs,
        "metric": arguments.metric,
        "tolerance": arguments.tolerance,
        "threads": arguments.np,
    }


def print_summary(summary: Mapping[str, Any], output: Path) -> None:
    print(*format_summary_lines(summary), f"Report: {output / 'report.html'}", sep="\n", flush=True)


def run(arguments: argparse.Namespace) -> None:
    from nnunet_ext.evaluation.evaluate import evaluate

    summary = evaluate(
        arguments.reference,
        arguments.predictions,
        arguments.output,
        images=arguments.images,
        annotations=arguments.annotations,
        seeds=arguments.seeds,
        **get_report_options(arguments),
    )
    print_summary(summary, arguments.output)
