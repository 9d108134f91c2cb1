"""Formats numbers and test results identically for the terminal, the page and the LaTeX table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MISSING = "\N{EN DASH}"


def format_number(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def format_percentage(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.2%}"


def format_signed(value: float) -> str:
    return f"{value:+.{4 if 0 < abs(value) < 0.01 else 3}f}"


def format_interval(bounds: list[float] | None) -> str:
    return f"{format_signed(bounds[0])} to {format_signed(bounds[1])}" if bounds else "none"


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    value, unit = (
        (seconds / 3600, "h") if seconds >= 5400 else (seconds / 60, "min") if seconds >= 90 else (seconds, "s")
    )
    return f"{value:.{2 if value < 10 else 1}f} {unit}"


def format_scaled(value: float | None, unit: str) -> str:
    return MISSING if value is None else f"{value / {'M': 1e6, 'GiB': 2**30}[unit]:.2f} {unit}"


def format_case_count(count: Mapping[str, int]) -> str:
    """Format the false alarms or the misses of a label, as in ``1 of 20``."""
    return "{cases} of {of}".format(**count) if count["of"] else MISSING


def format_verdict_counts(comparisons: Sequence[Mapping[str, Any]], model: str) -> str:
    """Count a model's results over its labels, as in ``3 better, 0 worse``."""
    counts = Counter(entry["verdict"] for entry in comparisons if entry["model"] == model)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in ("better", "worse"))


def format_summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    """Format the summary for a terminal. Many labels are averaged."""
    models, has_many_labels = summary["models"], summary["many_labels"]
    labels = summary["labels"] | {None: f"mean of {len(summary['labels'])} labels"}
    yield from filter(None, [summary["shared"]])
    for model in models.values():
        entries = {None: model["over_labels"]} if has_many_labels else model["labels"]
        scores = (
            f"{labels[label]} {format_number(entry['mean']['dice'])}"
            + f" (false alarms: {format_case_count(entry['false_alarms'])})" * bool(entry["false_alarms"]["cases"])
            for label, entry in entries.items()
        )
        yield f"{model['title']}: Dice {', '.join(scores)}"
    for entry in summary["overall" if has_many_labels else "comparisons"]:
        yield (
            f"{models[entry['model']]['title']} against {models[summary['baseline']]['title']}, "
            f"{labels[entry['label']]}: {entry['verdict']} ({summary['metric']} {format_signed(entry['difference'])}, "
            f"95% interval {format_interval(entry['interval'])}, corrected p {format_p_value(entry['p_corrected'])})"
            + f". By label: {format_verdict_counts(summary['comparisons'], entry['model'])}"
            * has_many_labels
        )
    yield from (f"Excluded: {case}: {reason}" for case, reason in summary["left_out"].items())
    yield from (f"Note: {note}" for note in summary["notes"])
