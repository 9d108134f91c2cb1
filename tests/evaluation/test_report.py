import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from nnunet_ext.evaluation.display_names import derive_titles
from nnunet_ext.evaluation.report.plots import _plot_cost
from nnunet_ext.evaluation.report.writer import write_report
from nnunet_ext.evaluation.report_inputs import ComparedModel, Cost, Curve, ReportInputs
from nnunet_ext.evaluation.settings import ReportSettings
from nnunet_ext.formats.case_files import find_masks
from nnunet_ext.formats.model_names import ModelName
from tests.evaluation.builders import read_results, run_evaluate, write_masks, write_shifted_cohort

CASE = '=1+1 <img src=x onerror="alert(1)">'
MODEL = r"[_50% & $\frac{a$ <b>肝</b>"
# Loads the report as it is in a frame of the given width, and records what the browser rendered.
PROBE = """<iframe src="out/report.html" width=%d onload="const page = this.contentDocument;
const texts = query => [...page.querySelectorAll(query)].map(element => element.innerText);
document.body.textContent = JSON.stringify({
  headings: texts('h2'), verdicts: texts('#verdicts tbody :is(th, .verdict)'),
  images: [...page.images].map(image => image.src.startsWith('data:') && image.naturalWidth > 0),
  outside: page.querySelectorAll('script, link, a, iframe').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth})"></iframe>"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")

    def create_masks(shift):
        files = find_masks(write_shifted_cohort(directory / str(shift), shift))
        return {CASE if case == "case_0" else case: file for case, file in files.items()}

    cost, curves = Cost(5_000_000, 200, 600.0, 1.5, None, "cpu"), [Curve({100: 0.5, 200: 0.2}, {100: 0.1, 200: 0.8})]
    models = [
        ComparedModel("base", {"base": create_masks(2)}, cost, curves),
        ComparedModel(MODEL, {MODEL: create_masks(1)}, replace(cost, steps=400)),
    ]
    write_report(ReportInputs("<Title>", create_masks(0), models), directory / "out", ReportSettings(threads=1))
    return directory / "out"


def test_report_escapes_names_in_csv_and_latex(output):
    _, rows = read_results(output)
    assert rows[0]["case"] == f"'{CASE}"
    table = (output / "table.tex").read_text(encoding="utf-8")
    assert r"{[}\_50\% \& \$\textbackslash{}frac\{a\$ \textless{}b\textgreater{}肝" in table
    assert {len(re.findall(r"(?<!\\)&", line)) for line in table.splitlines() if " & " in line} == {8}


def test_latex_table_shows_sd_and_best_in_bold(output):
    dice = [1 - 1 / (4 + n) for n in range(8)]
    cell = rf"\textbf{{{np.mean(dice):.3f}}} {{\scriptsize$\pm$ {np.std(dice, ddof=1):.3f}}}"
    base, better = (
        line for line in (output / "table.tex").read_text(encoding="utf-8").splitlines() if "scriptsize" in line
    )
    assert (better.split(" & ")[1], "textbf" in base) == (cell, False)


def test_report_shows_same_cases_for_every_model(output):
    texts = [element.text for element in ElementTree.parse(output / "figures/cases.svg").iterfind(".//{*}text")]
    assert texts[:5] == ["Reference", "Best", "case_7", "Median", "case_4"]
    assert [text for text in texts if text.startswith("Dice")] == [
        f"Dice {1 - shift / length:.3f}" for shift in (2, 1) for length in (11, 8, 4)
    ]
    assert (output / "figures/cases.pdf").read_bytes().startswith(b"%PDF")


def test_report_leads_with_overall_verdict_for_many_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nnunet_ext.evaluation.report.writer.draw_plots", lambda *_: {})
    stripes = np.broadcast_to(np.arange(1, 7, dtype=np.uint8)[:, None], (6, 20))
    directories = [
        write_masks(tmp_path / name, {f"case_{n}": stripes * (np.arange(20) >= lost * (1 + n)) for n in range(6)})
        for name, lost in {"truth": 0, "base": 2, "good": 1}.items()
    ]
    summary, _ = run_evaluate(tmp_path / "out", *directories, "--names", "Old", "New")
    (overall,) = summary["overall"]
    dice = [[2 * (20 - lost * n) / (40 - lost * n) for n in range(1, 7)] for lost in (1, 2)]
    assert (overall["means"], overall["verdict"]) == (pytest.approx(np.mean(dice, axis=1)), "better")
    assert "New against Old, mean of 6 labels: better" in capsys.readouterr().out
    assert "longtable" in (tmp_path / "out" / "table.tex").read_text()


@pytest.mark.parametrize(
    ("rows", "titles", "shared"),
    [
        (
            "TGUNet_plain_paper_9steps__a TGUNet_TEM_paper_9steps__a UNETR_TGUNet_paper_9steps__a _9steps__nnUNetPlans",
            ["U-Net", "+ TEM", "UNETR", "nnU-Net"],
            "All rows: 9 steps. All but nnU-Net: the paper's training, a.",
        ),
        ("TGUNet_TEM MSFANet_Muon DA5", ["TGU-Net TEM", "MSFA-Net (Muon)", "nnUNetTrainerDA5"], ""),
        (
            "DA5_9steps Fast_lr3e-4_9steps",
            ["nnUNetTrainerDA5", "nnU-Net (Fast, learning rate 3e-4)"],
            "All rows: 9 steps.",
        ),
        ("__nnUNetPlans __other", ["nnU-Net (nnUNetPlans)", "nnU-Net (other)"], ""),
    ],
)
def test_derive_titles_omits_common_traits(rows, titles, shared):
    assert derive_titles([ModelName.parse(f"nnUNetTrainer{row}") for row in rows.split()]) == (titles, shared)


def test_cost_plot_requires_three_models(output):
    summary, _ = read_results(output)
    assert not (output / "figures" / "cost.svg").exists()
    summary["models"]["third"] = summary["models"]["base"]
    assert [len(axes.lines) for axes in _plot_cost(summary).axes] == [3, 3, 3]


def test_report_flags_unequal_training_lengths(output):
    assert "Unequal training lengths (base: 200 steps;" in (output / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium; .ci/system-packages installs it")
@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.slow
def test_report_renders_in_chromium(output, tmp_path, width):
    probe = output.with_name("probe.html")
    probe.write_text(PROBE % width)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    dump = subprocess.run(["chromium", *flags, probe.as_uri()], capture_output=True, encoding="utf-8", check=True)
    page = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dump.stdout, re.DOTALL)[1]))
    assert page["headings"][:6] == [
        "Verdicts",
        "Scores",
        "The same cases under every model",
        "Paired differences",
        "Accuracy against cost",
        "Learning curves",
    ]
    assert page["verdicts"] == [MODEL, "better"]
    assert page["images"] == [True] * 3  # Two models get no scatter plot of their cost.
    assert (page["outside"], page["overflow"]) == (0, 0)
