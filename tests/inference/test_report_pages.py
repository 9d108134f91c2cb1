"""The summary page and the case pages, and what they say about trusting a mask."""

import html
import json
import re
import shutil
import sys
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

import nnunet_ext
from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.lesions import LabelProfile
from nnunet_ext.imaging.palette import get_label_color
from nnunet_ext.inference.jobs import case_page, case_report
from nnunet_ext.inference.jobs.summary_report import compute_case_agreement
from nnunet_ext.inference.measurement.label_context import LabelContext
from tests.imaging.builders import save_image
from tests.inference.browser import open_browser
from tests.inference.builders import (
    make_model,
    make_scan,
    make_threshold_model,
    read_table,
    record_training,
    run_predict,
)
from tests.inference.test_measure import make_liver

AWKWARD_NAME = "a&b #1 100%" if sys.platform == "win32" else "<b>\"a'&b? #1 100%"
LABELS = {"background": 0, "liver": 1, '</script><b>"tumor"': 2}
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium; see .ci/system-packages")


def read_page_text(path):
    page = re.sub(r"<(script|style).*?</\1>", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def read_headings(out):
    page = (out / "index.html").read_text(encoding="utf-8")
    return [(html.unescape(case), status) for case, status in re.findall(r"<h2>(.*) <span.*>(.*)</span>", page)]


def write_validation(model, scores):
    means = {str(value): {"Dice": score} for value, score in enumerate(scores, 1)}
    summary = {"mean": means, "foreground_mean": {}, "metric_per_case": [{}]}
    (model / "fold_0" / "validation").mkdir(exist_ok=True)
    (model / "fold_0" / "validation" / "summary.json").write_text(json.dumps(summary))


def write_pages(directory, scan, mask, name="a"):
    scan_file = save_image(scan, directory / "scan.nii").rename(directory / f"{name}.nii")
    assert not nnunet_ext.write_measurements(
        scan_file, save_image(mask, directory / "masks" / "a.nii"), directory / "out", LABELS
    )
    return directory / "out" / "pages" / f"{name}.html"


@pytest.fixture(scope="module")
def liver_page(tmp_path_factory):
    """It has tumors of 11 mm on slice 5 and of 6 mm on slice 8, and one of a single voxel."""
    scan, mask = make_liver()
    mask[7, 14, 4:16] = 2
    return write_pages(tmp_path_factory.mktemp("page"), scan, mask, AWKWARD_NAME)


@pytest.mark.parametrize(
    ("liver", "tumor", "count"), [(1500, 0, 0), (4000, 0.01, 0), (39000, 5, 1), (0, 0, 1), (300, 2500, 2)]
)
def test_find_doubts_flags_sizes_far_outside_training_range(liver, tumor, count):
    context = LabelContext(
        Labels("", {"liver": 1}), size_ranges={"volume_ml": {"liver": (900, 2500), "tumor": (0.1, 900)}}
    )
    sizes = [("liver", "organ", liver), ("tumor", "lesion", tumor), ("cyst", "lesion", 1)]
    rows = [{"label": name, "type": kind, "voxels": 1, "volume_ml": size} for name, kind, size in sizes]
    assert len(context.find_doubts(rows)) == count


def test_find_doubts_flags_label_absent_from_training():
    context = LabelContext(Labels("", {"liver": 1, "tumor": 2}), profiles={"liver": LabelProfile(1)})
    (doubt,) = context.find_doubts([{"label": name, "voxels": 0} for name in ("liver", "tumor")])
    assert "has not learned tumor" in doubt


def test_summary_page_lists_doubtful_cases_first(tmp_path, out):
    model = record_training(make_threshold_model(tmp_path), volume_ml={"organ": [0.2, 0.4]})
    for name, side in ((AWKWARD_NAME, 8), ("large", 20)):
        array = np.full((12, 30, 30), -100, np.int16)
        array[3:9, 4 : 4 + side, 4 : 4 + side] = 200
        save_image(array, tmp_path / "scans" / "x.nii").rename(tmp_path / "scans" / f"{name}.nii")
    (tmp_path / "scans" / "broken.nii").touch()
    nnunet_ext.export(model, tmp_path / "model.zip")
    outcome = nnunet_ext.predict(tmp_path / "scans", out, tmp_path / "model.zip")
    page = (out / "index.html").read_text(encoding="utf-8")
    assert read_headings(out) == [("large", "doubtful"), ("broken", "failed"), (AWKWARD_NAME, "ok")]
    assert re.fullmatch(r"organ is 1\.\d+ ml, and 0.2 to 0.4 in training.", outcome.doubts["large"])
    assert all(text in page for text in (outcome.doubts["large"], f"#{bytes(get_label_color(1)).hex()}"))
    assert ("<b>" in page, "http:" in page, "https:" in page) == (False, False, False)


def test_predict_shows_validation_dice_and_doubts_unlearned_label(model, scans, out, capsys):
    write_validation(model, [0.93, 0.61])
    assert run_predict(model, scans, out, "--fast") == 0
    rows = read_table(out / "volumes.csv")
    assert [(row["status"], row["validation_dice"], row["agreement"]) for row in rows] == [
        ("ok", "0.93", ""),
        ("ok", "0.61", ""),
    ]
    for page in (out / "index.html", out / "pages" / "a.html"):
        assert re.search(r"Validation Dice .* organ [\d.]+ ml 0\.93 .* lesion [\d.]+ ml 0\.61", read_page_text(page))

    write_validation(model, [0.93, 0.02])
    assert "has not learned lesion" in nnunet_ext.predict(scans, out, model, nnunet_ext.Settings(fast=True)).doubts["a"]
    assert (read_headings(out), capsys.readouterr().err.count("is done (")) == ([("a", "doubtful")], 1)


def test_summary_page_sorts_cases_by_agreement(tmp_path, scans, out):
    for seed in (1, 2, 3):
        save_image(make_scan(seed=seed), scans / f"b{seed}.nii.gz")
    assert run_predict(make_model(tmp_path, folds=(0, 1)), scans, out, "--fast") == 0
    scores = {}
    for row in read_table(out / "volumes.csv"):
        scores[row["case"]] = scores.get(row["case"], 0) + float(row["agreement"])
    assert [case for case, _ in read_headings(out)] == sorted(scores, key=scores.get) != sorted(scores)


def test_compute_case_agreement_omits_unlearned_labels():
    rows = [
        {"agreement": 0.9, "validation_dice": 0.8},
        {"agreement": 0.7},
        {"agreement": 0, "validation_dice": 0.01},
        {},
    ]
    assert compute_case_agreement(SimpleNamespace(volumes=rows)) == pytest.approx(0.8)


def test_predict_overlay_uses_model_window(model, scans, out, monkeypatch):
    options = {}
    monkeypatch.setattr(case_report, "overlay_png", lambda image, **keywords: options.update(keywords) or b"")
    assert run_predict(model, scans, out, "--fast") == 0
    assert (options["window"], options["title"], list(options["labels"])) == ((-400, 400), "a", ["organ", "lesion"])


def test_pages_fold_small_components_and_escape_names(liver_page):
    for page in (liver_page, liver_page.parents[1] / "index.html"):
        text, source = read_page_text(page), page.read_text(encoding="utf-8")
        assert "1 component under 5 mm, 0.00075 ml in total" in text
        assert (text.count("tumor burden"), "not a medical device" in text, AWKWARD_NAME in text) == (1, True, True)
        assert ("equivalent diameter" in text.lower(), "Largest diameter" in text, "mm²" in text) == (
            True,
            False,
            False,
        )
        assert ("<b>" in source, "http:" in source, "https:" in source) == (False, False, False)


def test_case_page_fits_size_limit_and_keeps_measured_slice(tmp_path, monkeypatch):
    """Noise compresses worse than any scan. The limits are scaled down with the scan."""
    monkeypatch.setattr(case_page, "MAX_IMAGE_BYTES", 300_000)
    monkeypatch.setattr(case_page, "MAX_SLICE_COUNT", 10)
    scan = np.random.default_rng(0).integers(-160, 240, (30, 300, 300), np.int16)
    mask = np.zeros(scan.shape, np.uint8)
    mask[12, 100:140, 100:140] = 2
    page = write_pages(tmp_path, scan, mask).read_text(encoding="utf-8")
    viewer = json.loads(re.search('id="data">(.*?)</script>', page)[1])
    assert 150_000 < len(page) < 320_000
    assert (len(viewer["slices"]), viewer["sliceNumbers"][viewer["start"]], viewer["width"]) == (11, 13, 192)


@pytest.mark.slow
@needs_chromium
def test_pages_work_in_chromium(liver_page, tmp_path):
    def perform_action(*commands):
        """Send input events, and return the slice's caption and the canvas (y, x, RGB) once it has been redrawn."""
        tab.run_script('void (rendered = new Promise((resolve) => canvas.addEventListener("render", resolve)))')
        for method, params in commands:
            tab.send_command(method, **params)
        caption = tab.run_script("rendered.then(() => sliceNumber.value)")
        return caption, np.array(Image.open(urlopen(tab.run_script("canvas.toDataURL()"))).convert("RGB"))

    def send_mouse(selector, *events):
        box = tab.run_script(f"document.querySelector('{selector}').getBoundingClientRect().toJSON()")
        position = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        return perform_action(*(("Input.dispatchMouseEvent", position | event) for event in events))

    def send_click(selector):
        return send_mouse(
            selector, *({"type": kind, "button": "left", "clickCount": 1} for kind in ("mousePressed", "mouseReleased"))
        )

    def find_extent(pixels, color):
        """Return the range of x and y with that color, in voxels."""
        rows, columns = np.nonzero(np.abs(pixels - np.array(color)).max(axis=2) < 40)
        scale_y, scale_x = np.divide((24, 36), pixels.shape[:2])
        return [
            round(value)
            for value in (
                *np.multiply([columns.min(), columns.max()], scale_x),
                *np.multiply([rows.min(), rows.max()], scale_y),
            )
        ]

    with open_browser(tmp_path) as tab:
        tab.open_page(liver_page.parents[1] / "index.html", width=390)
        assert tab.run_script("document.images[0].decode().then(() => document.images[0].naturalWidth)") == 1152
        assert tab.run_script("document.body.scrollWidth") <= 390
        assert tab.run_script("document.querySelector('section a').href") == liver_page.as_uri()
        tab.open_page(liver_page, width=390)
        assert tab.run_script("document.body.scrollWidth") <= 390

        tab.open_page(liver_page)
        tab.run_script("moveSlice(0)")
        caption, pixels = send_click('tr[data-lesion="2"] button')
        assert (caption, find_extent(pixels, get_label_color(1))) == ("Slice 8 of 10", [2, 32, 2, 22])
        row = round(14.5 / 24 * len(pixels))  # The long axis is white, from x = 4 to 16.
        axis = pixels[row - 1 : row + 1].min(axis=2).max(axis=0) > 185
        assert axis[round(4.2 / 36 * len(axis)) : round(15.8 / 36 * len(axis))].mean() > 0.95
        assert not axis[round(1 / 36 * len(axis)) : round(3.8 / 36 * len(axis))].any()

        caption, pixels = send_click('tr[data-lesion="1"]')
        assert (caption, find_extent(pixels, get_label_color(2))) == ("Slice 5 of 10", [4, 24, 4, 12])
        caption, pixels = send_click("#outlines")
        assert (caption, np.ptp(pixels[40:-40, 40:-40], axis=2).max()) == ("Slice 5 of 10", 0)
        assert pixels[len(pixels) // 3, pixels.shape[1] // 3, 0] == pytest.approx(127, abs=6)  # 40 HU in -160 to 240
        assert send_mouse("canvas", {"type": "mouseWheel", "deltaX": 0, "deltaY": 100})[0] == "Slice 4 of 10"
        assert perform_action(("Input.dispatchKeyEvent", {"type": "keyDown", "key": "ArrowUp"}))[0] == "Slice 5 of 10"

    assert [event for event in tab.events if event["method"] in ("Runtime.exceptionThrown", "Log.entryAdded")] == []
    urls = [event["params"]["request"]["url"] for event in tab.events if event["method"] == "Network.requestWillBeSent"]
    assert {url.partition(":")[0] for url in urls} == {"file", "data"}
