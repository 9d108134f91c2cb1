"""Renders ``table.tex``, the main table for a paper."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnunet_ext.evaluation.report.formatting import MISSING, format_interval, format_number, format_signed
from nnunet_ext.evaluation.settings import COLUMNS, METRICS
from nnunet_ext.evaluation.summary import SIGNIFICANT_VERDICTS, Summary

_ROWS_PER_PAGE = 40
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # A bracket or star that opens a row would be read as an argument of the line break before it.
        **{character: f"{{{character}}}" for character in "[]*"},
        **dict.fromkeys(map(chr, range(32)), " "),
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def escape_latex(text: str) -> str:
    return text.translate(_ESCAPES)


def render_latex_table(summary: Summary) -> str:
    """Render a block of rows for each label, and one for their mean. Many labels get a row each in a second table."""
    has_many_labels = bool(summary["many_labels"])
    blocks: list[str | None] = [] if has_many_labels else list(summary["labels"])
    if len(summary["labels"]) > 1:
        blocks.append(None)
    lines = [r"% Needs \usepackage{booktabs,graphicx" + ",longtable" * has_many_labels + "}"]
    lines += [f"% {escape_latex(text)}" for text in (*summary["notes"], f"Methods: {summary['methods']}")]
    blocks_per_table = max(1, _ROWS_PER_PAGE // (len(summary["models"]) + 1))
    for first in range(0, len(blocks), blocks_per_table):
        lines += _render_table(summary, blocks[first : first + blocks_per_table])
    return "\n".join([*lines, *(_render_label_table(summary) if has_many_labels else ())]) + "\n"


def _render_table(summary: Summary, blocks: Sequence[str | None]) -> Iterator[str]:
    models, columns = summary["models"], summary["columns"]
    modules = list(dict.fromkeys(module for model in models.values() for module in model["modules"]))
    comparisons = {(entry["model"], entry["label"]): entry for entry in (*summary["comparisons"], *summary["overall"])}
    header = ["Model", *map(escape_latex, modules), *(COLUMNS[column].title for column in columns)]
    if comparisons:
        header.append(rf"$\Delta$ {METRICS[summary['metric']].title} (95\% interval)")
    caption = f"{summary['title']}: {summary['cases']} cases of {summary['patients']} patients."
    caption = " ".join(filter(None, [caption, summary["shared"], summary["setup"]]))
    legend = r"Mean $\pm$ standard deviation over cases" if any(blocks) else "Means"
    legend += "; the best is bold."
    legend += f" Surface Dice at {summary['surface_tolerance_mm']:g} mm." * ("surface_dice" in columns)
    legend += r" $\Delta$ is over the cases that have the label; $^*$: $p < 0.05$ after Holm's correction." * bool(
        comparisons
    )
    yield from (r"\begin{table}", r"\centering", rf"\caption{{{escape_latex(caption)} {legend}}}\smallskip")
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{l{'c' * len(modules)}{'r' * (len(header) - len(modules) - 1)}}}"
    yield from (r"\toprule", _format_row(header))
    for label in blocks:
        name = f"Mean over {len(summary['labels'])} labels" if label is None else summary["labels"][label]
        yield from (r"\midrule", rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{escape_latex(name)}}}}} \\")
        cells = [_format_cells(list(models.values()), label, column) for column in columns]
        for (key, model), scores in zip(models.items(), zip(*cells, strict=True), strict=True):
            check_marks = [r"$\surd$" * model["modules"].get(module, False) for module in modules]
            difference = "baseline" if key == summary["baseline"] else _format_difference(comparisons.get((key, label)))
            yield _format_row([escape_latex(model["title"]), *check_marks, *scores, difference][: len(header)])
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")


def _render_label_table(summary: Summary) -> Iterator[str]:
    models, metric = summary["models"], summary["metric"]
    significant = {
        (entry["model"], entry["label"]) for entry in summary["comparisons"] if entry["verdict"] in SIGNIFICANT_VERDICTS
    }
    angle = 90 * (len(models) > 4)
    header = _format_row(
        ["Label", *(rf"\rotatebox{{{angle}}}{{{escape_latex(model['title'])}}}" for model in models.values())]
    )
    yield rf"{{\footnotesize\setlength{{\tabcolsep}}{{3pt}}\begin{{longtable}}{{l{'r' * len(models)}}}"
    yield rf"\caption{{Mean {METRICS[metric].title} by label; the best is bold. $^*$: differs significantly.}} \\"
    yield from (r"\toprule", header, r"\midrule\endfirsthead", r"\toprule", header, r"\midrule\endhead")
    for label, name in summary["labels"].items():
        cells = _format_cells(list(models.values()), label, metric, with_sd=False)
        stars = [r"\rlap{$^*$}" * ((key, label) in significant) for key in models]
        yield _format_row([escape_latex(name), *map(str.__add__, cells, stars)])
    yield from (r"\bottomrule", r"\end{longtable}}")


def _format_cells(
    models: Sequence[Mapping[str, Any]], label: str | None, column: str, with_sd: bool = True
) -> list[str]:
    """Format the cell of ``column`` for each model. All scores that round to the best value are bold."""
    entries = [model["over_labels"] if label is None else model["labels"][label] for model in models]
    digits, ranking_key = COLUMNS[column].digits, COLUMNS[column].ranking_key
    means = [entry["mean"][column] for entry in entries]
    ranks = [None if mean is None else ranking_key(round(mean, digits)) for mean in means]
    best = max((rank for rank in ranks if rank is not None), default=None)
    cells = []
    for entry, mean, rank in zip(entries, means, ranks, strict=True):
        text = format_number(mean, digits).replace("-", "$-$").replace(MISSING, "--")
        if rank is not None and rank == best and len(set(ranks)) > 1:
            text = rf"\textbf{{{text}}}"
        if with_sd and (sd := entry.get("sd", {}).get(column)) is not None:
            text += rf" {{\scriptsize$\pm$ {format_number(sd, digits)}}}"
        cells.append(text)
    return cells


def _format_difference(entry: Mapping[str, Any] | None) -> str:
    if entry is None:
        return ""
    star = "$^*$" * (entry["verdict"] in SIGNIFICANT_VERDICTS)
    return f"{format_signed(entry['difference'])} ({format_interval(entry['interval'])}){star}".replace("-", "$-$")


def _format_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
