"""The report's figures, as SVG for the page and as PDF for LaTeX."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nnunet_ext.evaluation.aggregation import get_paired_scores
from nnunet_ext.evaluation.case_evaluation import EvaluationResults
from nnunet_ext.evaluation.report.examples import select_examples
from nnunet_ext.evaluation.report_inputs import ReportInputs
from nnunet_ext.evaluation.settings import METRICS
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.imaging.palette import get_label_color, get_label_names

_COLORS = ("#5b6573", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c6d31")
_MARKERS = "osD^v"
_WIDTH = 10.5
_TILES_PER_ROW, _MAX_LEGEND_LABELS = 7, 60
_MIN_SCATTER_POINTS = 3
_STYLE = {
    "text.parse_math": False,  # names stay text
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers reject the default, type 3.
    "svg.hashsalt": "nnunet-ext",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3af",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf0",
    "legend.frameon": False,
}
_COSTS = {
    "training_seconds": ("Training (minutes a fold)", 60),
    "prediction_seconds_per_case": ("Prediction (seconds a case)", 1),
    "parameters": ("Parameters (millions)", 1e6),
}


def draw_plots(inputs: ReportInputs, results: EvaluationResults, summary: Summary) -> dict[str, bytes]:
    """Return the content of each figure file by its name. Figures without data are omitted."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        figures = {
            "cases": _plot_cases(inputs, results, summary),
            "differences": _plot_differences(inputs, results, summary),
            "cost": _plot_cost(summary),
            "curves": _plot_curves(inputs, summary),
            "froc": _plot_froc(summary),
        }
        return {
            f"{name}.{extension}": _serialize_figure(f, extension)
            for name, f in figures.items()
            if f
            for extension in ("svg", "pdf")
        }


def _plot_cases(inputs: ReportInputs, results: EvaluationResults, summary: Summary) -> Figure | None:
    """Plot a row for each case and a column for each model. Many models wrap into several bands."""
    if not (examples := select_examples(inputs, results)):
        return None
    titles = ["Reference", *_get_titles(summary)]
    band_count = math.ceil(len(titles) / _TILES_PER_ROW)
    column_count, band_height = math.ceil(len(titles) / band_count), len(examples) + 0.3
    inches = _WIDTH / (max(column_count, 5) + 0.3)
    values = sorted(set().union(*(example.values for example in examples)))[:_MAX_LEGEND_LABELS]
    height, legend_height = inches * band_count * band_height, 0.1 + 0.22 * math.ceil(len(values) / 4)
    figure = Figure((_WIDTH, height + legend_height))
    axes = figure.add_axes((0, legend_height / (height + legend_height), 1, height / (height + legend_height)))
    for index, title in enumerate(titles):
        band, left = divmod(index, column_count)
        top = band * band_height + 0.3
        axes.text(
            left + 0.5, top - 0.04, _wrap_text(title, round(12 * inches)), ha="center", va="bottom", weight="bold"
        )
        for row, example in enumerate(examples):
            box = (left + 0.01, left + 0.99, top + row + 0.99, top + row + 0.01)
            axes.imshow(example.tiles[index], extent=box, interpolation="none")
            if index:
                dice = f"Dice {example.dice[index - 1]:.3f}"
                axes.text(
                    left + 0.05, top + row + 0.95, dice, color="white", size=8, bbox={"fc": "k", "ec": "none", "pad": 1}
                )
            if not left:
                name = f"{example.rank}\n{_truncate_text(example.case, round(13 * inches))}"
                axes.text(-0.03, top + row + 0.5, name, rotation=90, ha="right", va="center", ma="center", size=8.5)
    axes.set(xlim=(-0.3, column_count), ylim=(band_count * band_height, 0))
    axes.set_axis_off()
    names = get_label_names(inputs.labels.structures) if inputs.labels else {}
    handles = [Patch(color=f"#{bytes(get_label_color(value)).hex()}") for value in values]
    texts = [_truncate_text(names.get(value, f"label {value}"), 32) for value in values]
    figure.legend(handles, texts, loc="lower center", ncols=4, borderaxespad=0)
    return figure


def _plot_differences(inputs: ReportInputs, results: EvaluationResults, summary: Summary) -> Figure | None:
    comparisons, metric, names = (
        summary["overall"] or summary["comparisons"],
        summary["metric"],
        list(summary["models"]),
    )
    if not comparisons:
        return None
    figure = Figure((_WIDTH, 0.95 + 0.34 * len(comparisons)), layout="constrained")
    cases, means = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    jitter = np.random.default_rng(0).uniform(-0.27, 0.27, summary["cases"])
    for row, entry in enumerate(comparisons):
        index = names.index(entry["model"])
        model, baseline = (get_paired_scores(inputs.models[i], results, entry["label"], metric) for i in (index, 0))
        cases.plot(
            model.mean(axis=0) - baseline.mean(axis=0), row + jitter, **_get_style(index), ls="", ms=4, mew=0, alpha=0.5
        )
        means.plot(entry["difference"], row, **_get_style(index))
        if entry["interval"]:
            means.plot(entry["interval"], [row, row], color=_get_style(index)["color"], lw=2)
    ticks = [_truncate_text(summary["models"][entry["model"]]["title"]) for entry in comparisons]
    if len(summary["labels"]) > 1 and not summary["overall"]:
        ticks = [
            f"{tick}: {_truncate_text(summary['labels'][e['label']])}"
            for tick, e in zip(ticks, comparisons, strict=True)
        ]
    cases.set(yticks=range(len(ticks)), yticklabels=ticks, ylim=(len(ticks) - 0.5, -0.5))
    for axes, title in ((cases, "Each case"), (means, "Mean and 95% interval")):
        axes.axvline(0, color="#1c2430", lw=0.8)
        axes.grid(False, axis="y")
        axes.locator_params(axis="x", nbins=6)
        axes.set(title=title, xlabel=f"{METRICS[metric].title} minus the baseline's")
    return figure


def _plot_cost(summary: Summary) -> Figure | None:
    models = summary["models"].values()
    recorded_keys = [key for key in _COSTS if any(model["cost"] and model["cost"][key] is not None for model in models)]
    if not recorded_keys or len(models) < _MIN_SCATTER_POINTS:
        return None
    figure, panels = _create_panels(len(recorded_keys), _get_titles(summary), sharey=True)
    for axes, key in zip(panels, recorded_keys, strict=True):
        title, unit = _COSTS[key]
        for index, model in enumerate(models):
            if model["cost"] and model["cost"][key] is not None:
                axes.plot(model["cost"][key] / unit, model["mean_dice"], **_get_style(index), ms=9, clip_on=False)
        axes.margins(y=0.25)
        axes.set(xlabel=title, xlim=(0, 1.15 * axes.get_xlim()[1]))
    panels[0].set_ylabel("Mean Dice")
    return figure


def _plot_curves(inputs: ReportInputs, summary: Summary) -> Figure | None:
    """Plot each series for which some fold has at least two points. A one-epoch run has a single pseudo Dice."""
    curves = [(index, curve) for index, model in enumerate(inputs.models) for curve in model.curves]
    series = {"training_loss": "Training loss", "pseudo_dice": "Pseudo Dice on validation patches"}
    if not (keys := [key for key in series if any(len(getattr(curve, key)) > 1 for _, curve in curves)]):
        return None
    figure, panels = _create_panels(len(keys), _get_titles(summary))
    for axes, key in zip(panels, keys, strict=True):
        for index, curve in curves:
            points = getattr(curve, key)
            axes.plot(
                list(points),
                list(points.values()),
                **_get_style(index),
                lw=1.2,
                ms=4,
                markevery=[-1] * bool(points),
                alpha=0.85,
            )
        axes.set(title=series[key], xlabel="Step", xlim=(0, 1.03 * axes.get_xlim()[1]))
        axes.locator_params(axis="x", integer=True)
    return figure


def _plot_froc(summary: Summary) -> Figure | None:
    curves = [model["froc"] for model in summary["models"].values()]
    if not curves[0]:
        return None
    figure, (axes,) = _create_panels(1, _get_titles(summary))
    rates = curves[0]["false_positives_per_scan"]
    for index, curve in enumerate(curves):
        axes.plot(curve["sensitivity"], **_get_style(index))  # each rate is twice the one before
    axes.set(xticks=range(len(rates)), xticklabels=[f"{rate:g}" for rate in rates], ylim=(-0.03, 1.03))
    axes.set(xlabel="False positives per scan", ylabel="Sensitivity")
    return figure


def _create_panels(panel_count: int, models: Sequence[str], sharey: bool = False) -> tuple[Figure, Sequence[Axes]]:
    column_count = min(5, 120 // (6 + max(len(_truncate_text(name)) for name in models)))
    figure = Figure((_WIDTH, 3.1 + 0.22 * math.ceil(len(models) / column_count)), layout="constrained")
    handles = [Line2D([], [], **_get_style(index)) for index in range(len(models))]
    figure.legend(handles, [_truncate_text(name) for name in models], loc="outside lower center", ncols=column_count)
    return figure, list(figure.subplots(1, panel_count, sharey=sharey, squeeze=False)[0])


def _get_style(index: int) -> dict:
    return {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}


def _get_titles(summary: Summary) -> list[str]:
    return [model["title"] for model in summary["models"].values()]


def _truncate_text(name: str, max_length: int = 54) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)
    half_length = max_length // 2
    return (
        printable
        if len(name) <= max_length
        else f"{printable[: half_length - 1]}\N{HORIZONTAL ELLIPSIS}{printable[-half_length:]}"
    )


def _wrap_text(name: str, width: int) -> str:
    """Wrap ``name`` between words, to at most two lines."""
    first, *rest = textwrap.wrap(_truncate_text(name, 200), width, break_long_words=False, break_on_hyphens=False) or [
        ""
    ]
    return "\n".join(_truncate_text(line, width) for line in (first, " ".join(rest)) if line)


def _serialize_figure(figure: Figure, extension: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format=extension, metadata={"Date" if extension == "svg" else "CreationDate": None, "Creator": None}
    )
    figure.set_layout_engine(None)  # The layout takes most of the time, and is reused for the next format.
    return buffer.getvalue()
