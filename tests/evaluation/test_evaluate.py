import errno
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_ext.cli import main
from nnunet_ext.utils.files import write_json
from tests.evaluation.builders import create_box, create_image, run_evaluate, write_masks, write_shifted_cohort

STORED = Path(__file__).parent / "stored"
MASK = create_box((2, 2, 2), (4, 5, 6)) + create_box((3, 3, 3), (2, 2, 2))


@pytest.fixture(autouse=True)
def _disable_figures(monkeypatch):
    """Figures take most of a report's time, and test_report.py covers them."""
    monkeypatch.setattr("nnunet_ext.evaluation.report.writer.draw_plots", lambda *_: {})


def write_labels(directory, **labels):
    write_json(directory / "dataset.json", {"labels": {"background": 0, **labels}})


def test_evaluate_writes_verdicts_and_files(tmp_path, capsys):
    directories = [
        write_shifted_cohort(tmp_path / name, shift)
        for name, shift in {"truth": 0, "base": 2, "good": 1, "bad": 3}.items()
    ]
    summary, rows = run_evaluate(tmp_path / "out", *directories, write_shifted_cohort(tmp_path / "same", 2))
    verdicts = {entry["model"]: entry["verdict"] for entry in summary["comparisons"]}
    assert verdicts == {"good": "better", "bad": "worse", "same": "no detectable difference"}
    better = summary["comparisons"][0]
    assert better["difference"] == pytest.approx(np.mean([1 / (4 + n) for n in range(8)]))
    assert 0 < better["interval"][0] < better["difference"] < better["interval"][1]
    assert better["p_corrected"] == pytest.approx(3 * better["p"])
    assert summary["models"]["base"]["labels"]["1"]["global"]["dice"] == pytest.approx(1 - 16 / 60)
    assert list(rows[0])[:5] == ["model", "case", "label", "dice", "iou"]
    assert (len(rows), *list(rows[0].values())[:4]) == (32, "base", "case_0", "1", "0.5")
    assert "one training run of each" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "figures",
        "metrics.csv",
        "report.html",
        "summary.json",
        "table.tex",
    }

    summary, _ = run_evaluate(tmp_path / "out", *directories, "--metric", "assd")
    assert [(e["difference"] < 0, e["verdict"]) for e in summary["comparisons"]] == [(True, "better"), (False, "worse")]


def test_evaluate_reads_patients_from_groups_or_dataset(tmp_path):
    directories = [
        write_shifted_cohort(tmp_path / name, shift) for name, shift in {"labelsTr": 0, "base": 2, "good": 1}.items()
    ]
    patients = {f"case_{n}": f"Secret Name {n // 4}" for n in range(8)}
    (tmp_path / "groups.csv").write_text("case,patient\n" + "".join(f"{c},{p}\n" for c, p in patients.items()))
    provided, _ = run_evaluate(tmp_path / "out", *directories, "--groups", tmp_path / "groups.csv")
    assert not any(b"secret" in path.read_bytes().lower() for path in (tmp_path / "out").rglob("*.*"))
    description = {"labels": {"background": 0, "liver": 1}, "nnunet_ext": {"patients": patients}}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    found, _ = run_evaluate(tmp_path / "out", *directories)
    assert found["labels"] == {"1": "liver"}
    (tmp_path / "other.json").write_text('{"labels": {"background": 0, "organ": 1}}')
    for summary in (
        provided,
        found,
        run_evaluate(tmp_path / "out", *directories, "-djfile", tmp_path / "other.json")[0],
    ):
        assert (summary["patients"], summary["comparisons"][0]["verdict"]) == (2, "too few patients")


def test_evaluate_groups_directories_by_seeds(tmp_path):
    shifts = {"a/1/validation": 2, "a/2/validation": 3, "b/1/validation": 0, "b/2/validation": 3}
    directories = [write_shifted_cohort(tmp_path / name, shift) for name, shift in {"truth": 0, **shifts}.items()]
    summary, rows = run_evaluate(tmp_path / "out", *directories, "--seeds", 2)
    assert {row["model"] for row in rows} == {"a/1", "a/2", "b/1", "b/2"}
    (comparison,) = summary["comparisons"]
    assert (comparison["runs"], comparison["verdict"]) == ([2, 2], "no detectable difference")
    assert summary["models"]["b/1 and 1 more"]["labels"]["1"]["run_means"][0] == 1
    assert not any("one training run" in note for note in summary["notes"])


@pytest.mark.upstream
def test_evaluate_matches_upstream_dice_and_counts_empty_masks(tmp_path):
    from nnunetv2.evaluation.evaluate_predictions import compute_metrics
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    baseline = np.minimum(MASK, 1)
    reference = write_masks(tmp_path / "truth", {"a": MASK, "b": baseline, "c": MASK, "d": baseline})
    model = write_masks(
        tmp_path / "model", {"a": np.roll(MASK, 1, 1), "b": baseline, "c": baseline, "d": MASK, "e": MASK}
    )
    summary, rows = run_evaluate(tmp_path / "out", reference, model)
    upstream = [
        compute_metrics(str(file), str(model / file.name), SimpleITKIO(), [1, 2]) for file in reference.iterdir()
    ]
    scores = summary["models"]["model"]
    for label in (1, 2):
        expected = np.nanmean([case["metrics"][label]["Dice"] for case in upstream])
        assert scores["labels"][str(label)]["mean"]["dice"] == pytest.approx(expected)
    assert scores["labels"]["2"]["false_alarms"] == {"cases": 1, "of": 2}
    assert scores["labels"]["2"]["empty"] == {"both": 1, "prediction_only": 1, "reference_only": 1}
    assert (len(rows), rows[3]["dice"], rows[-1]["dice"], rows[-1]["rvd"]) == (8, "", "0.0", "")
    wrong = np.count_nonzero(np.roll(MASK, 1, 1) != MASK) + 16
    assert scores["all_classes"]["pixel_accuracy"] == pytest.approx(1 - wrong / (4 * MASK.size))
    assert "not scored: e" in summary["notes"][0]


def test_evaluate_is_invariant_to_orientation_dtype_format_and_name(tmp_path):
    axes = itertools.chain.from_iterable(
        itertools.product(*order) for order in itertools.permutations(["LR", "PA", "SI"])
    )
    types = itertools.cycle([sitk.sitkUInt8, sitk.sitkInt16, sitk.sitkUInt16, sitk.sitkFloat32])
    extensions = itertools.cycle([".nii.gz", ".NII.GZ", ".nrrd", ".mha", ".nii"])
    prediction = create_image(np.roll(MASK, (1, 2), (0, 2)))
    for code, item_type, extension in zip(map("".join, axes), types, extensions, strict=False):
        write_masks(tmp_path / "truth", {f"Mu\u0308ller, v1.2 {code}": MASK})
        write_masks(
            tmp_path / "model",
            {f"Müller, v1.2 {code}": sitk.Cast(sitk.DICOMOrient(prediction, code), item_type)},
            extension,
        )
    for system_file in ("._a.nii.gz", ".DS_Store", "Thumbs.db", "summary.json"):
        (tmp_path / "truth" / system_file).write_text("clutter")
    _, rows = run_evaluate(tmp_path / "out", tmp_path / "truth", tmp_path / "model")
    assert len(rows) == 96
    assert len({tuple(row.values())[2:] for row in rows}) == 2
    assert float(rows[1]["mssd"]) == pytest.approx(np.hypot(2, 1))


def test_evaluate_scores_2d_masks_with_images(tmp_path):
    flat = create_box((1, 1), (5, 5), (8, 8))
    reference, model = (
        write_masks(tmp_path / "truth", {"a": flat}),
        write_masks(tmp_path / "model", {"a": np.roll(flat, 1, 1)}),
    )
    _, (row,) = run_evaluate(
        tmp_path / "out", reference, model, "--images", write_masks(tmp_path / "scans", {"a_0000": flat})
    )
    assert (row["dice"], row["mssd"]) == ("0.8", "0.5")


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ({"other": MASK}, [], "no prediction for 1 of 1 cases: a"),
        ({}, [], "no file"),
        ({"a": MASK[1:]}, [], "is not aligned with the grid"),
        ({"a": create_image(MASK, (0.6, 1, 2))}, [], "is not aligned with the grid"),
        ({"a": MASK * 0.3}, [], "not integers"),
        ({"a": np.arange(MASK.size, dtype=np.int16).reshape(MASK.shape)}, [], "a scan, not a mask"),
        ({"a": MASK * 3}, ["-djfile", "dataset.json"], "has the value 3, which no label"),
        ({"a": MASK}, ["-djfile", "absent.json"], "absent.json"),
        ({"a": MASK}, ["--images", "."], "no file"),
        ({"a": MASK}, ["--seeds", "2"], "does not divide"),
        ({"a": MASK}, ["--tolerance", "nan"], "tolerance"),
        ({"a": MASK}, ["--organs", "spleen"], "names 'spleen', expected one of the labels label 1, label 2"),
        ({"a": MASK}, ["-o", "model"], "is one of the inputs"),
        ({"a": MASK}, ["-o", "."], "written by another program"),
    ],
)
def test_evaluate_rejects_invalid_input_without_output(tmp_path, monkeypatch, capsys, masks, options, message):
    monkeypatch.chdir(tmp_path)
    write_masks(tmp_path / "truth", {"a": MASK})
    write_masks(tmp_path / "model", masks)
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "tumor": 2}}')
    (tmp_path / "summary.json").write_text('{"foreground_mean": {}}')
    before = set(tmp_path.rglob("*"))
    assert main(["evaluate", "truth", "model", "-o", "out", *options]) == 1
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_evaluate_names_all_invalid_files(tmp_path, capsys):
    reference, model = write_shifted_cohort(tmp_path / "truth", 0, 3), write_shifted_cohort(tmp_path / "model", 1, 3)
    for file in (model / "case_0.nii.gz", model / "case_2.nii.gz"):
        file.write_bytes(file.read_bytes()[:-20])
    assert main(["evaluate", str(reference), str(model), "-o", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert [f"case_{n}" in message for n in range(3)] == [True, False, True]
    write_masks(model, {"case_1": MASK}, ".nrrd")
    assert main(["evaluate", str(reference), str(model), "-o", str(tmp_path / "out")]) == 1
    assert "are the same case" in capsys.readouterr().err


@pytest.mark.slow
def test_evaluate_imports_no_torch(tmp_path):
    masks = write_shifted_cohort(tmp_path / "masks", 0, 2)
    script = "import sys; from nnunet_ext.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "evaluate", masks, masks, masks, "-o", tmp_path / "out"], check=True)


def test_evaluate_skips_absent_labels(tmp_path):
    """Each case has one of three classes, as on Figshare, and a fourth class is in none."""
    reference = {f"case_{n}": create_box((2, 2, 2), (4, 4, 4), value=1 + n % 3) for n in range(21)}
    directories = [write_masks(tmp_path / "labelsTs", reference)]
    directories.append(write_masks(tmp_path / "empty", {case: 0 * mask for case, mask in reference.items()}))
    directories.append(write_masks(tmp_path / "perfect", reference))
    write_labels(tmp_path, a=1, b=2, c=3, d=4)
    summary, _ = run_evaluate(tmp_path / "out", *directories)
    assert [model["mean_dice"] for model in summary["models"].values()] == [0, 1]
    found = [
        (e["label"], e["patients"], e["difference"], e["p_corrected"], e["verdict"]) for e in summary["comparisons"]
    ]
    assert found == [(label, 7, 1, 3 / 64, "better") for label in "123"]
    summary, _ = run_evaluate(
        tmp_path / "out", *directories, shutil.copytree(directories[-1], tmp_path / "perfect too")
    )
    assert [entry["verdict"] for entry in summary["comparisons"]] == ["too few patients"] * 6
    assert any("take 8 patients" in note for note in summary["notes"])  # 6 / 2^7 is the first below 0.05


def test_evaluate_matches_labels_by_name_in_fold_validation(tmp_path, capsys):
    reference = write_masks(tmp_path / "labelsTr", dict.fromkeys("abc", MASK))
    write_labels(tmp_path, liver=1, tumour=2)
    model = tmp_path / "nnUNetTrainerTGUNet_5steps__nnUNetPlans__2d"
    fold = write_masks(model / "fold_0" / "validation", {"b": np.array([0, 3, 1], np.uint8)[MASK]})
    (fold / "summary.json").touch()
    write_labels(model, Tumor=1, spleen=2, Liver=3)
    summary, _ = run_evaluate(tmp_path / "out", reference, fold)
    (scores,) = summary["models"].values()
    assert (summary["cases"], scores["mean_dice"], scores["title"]) == (1, 1, "TGU-Net")
    write_labels(model, cancer=1, liver=3)
    assert main(["evaluate", str(reference), str(fold), "-o", str(tmp_path / "out")]) == 1
    assert "cannot be matched by name" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "1", "white", "tif"])
def test_evaluate_scores_any_raster_encoding(tmp_path, mode):
    flat = create_box((1, 1), (5, 5), (8, 9))
    for directory in ("truth", "model", "scans"):
        (tmp_path / directory).mkdir()
    Image.fromarray(flat).save(tmp_path / "truth" / "a.png")
    raster = Image.fromarray(np.roll(flat, 1, 1) * (255 if mode in ("1", "white") else 1))
    if mode == "P":
        raster.putpalette([0, 0, 0, 200, 30, 30])
    elif mode.isupper() or mode == "1":
        raster = raster.convert(mode)
    raster.save(tmp_path / "model" / ("a.tif" if mode == "tif" else "a.PNG"))
    summary, (row,) = run_evaluate(tmp_path / "out", tmp_path / "truth", tmp_path / "model")
    assert (row["dice"], row["mssd"], "in pixels" in summary["notes"][0]) == ("0.8", "1.0", True)


def test_evaluate_uses_tiff_spacing_file(tmp_path):
    for name, mask in {"truth": MASK, "model": np.roll(MASK, 1, 0)}.items():
        write_json(tmp_path / name / "a.json", {"spacing": [3, 1, 1]})
        tifffile.imwrite(tmp_path / name / "a.tiff", mask)
    assert run_evaluate(tmp_path / "out", tmp_path / "truth", tmp_path / "model")[1][1]["mssd"] == "3.0"


@pytest.mark.parametrize("previous", ["nothing", "format_1", "format_2", "format_3", "current"])
def test_evaluate_preserves_edited_table(tmp_path, capsys, previous):
    masks, output = write_shifted_cohort(tmp_path / "masks", 0, 1), tmp_path / "out"
    if previous.startswith("format"):
        shutil.copytree(STORED / previous, output, copy_function=shutil.copyfile)
        run_evaluate(shutil.copytree(output, tmp_path / "unmodified", copy_function=shutil.copyfile), masks, masks)
    elif previous == "current":
        run_evaluate(output, masks, masks)
    output.mkdir(exist_ok=True)
    with (output / "table.tex").open("a") as table:
        table.write("% edited")
    status = main(["evaluate", str(masks), str(masks), "-o", str(output)])
    if previous == "format_1":  # It has no digests, so all its files are kept.
        assert status == 0
        (backup,) = output.glob("previous_*")
        assert {path.name for path in backup.iterdir()} == {"metrics.csv", "summary.json", "table.tex"}
    else:
        assert status == 1
        assert "table.tex is not from a previous report, or has been edited" in capsys.readouterr().err
    assert sum(path.read_text().endswith("% edited") for path in output.rglob("table.tex")) == 1


def test_evaluate_preserves_previous_report_on_full_disk(tmp_path, monkeypatch):
    reference, model = write_shifted_cohort(tmp_path / "truth", 0, 1), write_shifted_cohort(tmp_path / "model", 1, 1)
    run_evaluate(tmp_path / "out", reference, reference)
    before, write = {file: file.read_bytes() for file in tmp_path.glob("out/*.*")}, Path.write_text

    def raise_disk_full(path, *arguments, **options):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    assert main(["evaluate", str(reference), str(model), "-o", str(tmp_path / "out")]) == 1
    assert {file: file.read_bytes() for file in tmp_path.glob("out/*.*")} == before


def write_validation(model, fold, masks):
    (write_masks(model / f"fold_{fold}" / "validation", masks) / "summary.json").touch()


def test_evaluate_joins_folds_of_model_directories(tmp_path, capsys):
    reference = write_masks(tmp_path / "labelsTr", dict.fromkeys("abc", MASK))
    first, second = (tmp_path / f"nnUNetTrainer__nnUNetPlans__{name}" for name in ("3d_fullres", "2d"))
    write_validation(first, 0, {"a": MASK, "c": MASK})
    write_validation(first, 1, {"b": 0 * MASK})
    write_validation(first, "all", dict.fromkeys("abc", MASK))
    write_masks(first / "fold_2" / "validation", {"a": 0 * MASK})  # unfinished
    write_validation(second, 0, {"a": MASK, "c": MASK})
    summary, rows = run_evaluate(tmp_path / "out", reference, first)
    assert [(row["case"], row["dice"]) for row in rows[::2]] == [("a", "1.0"), ("b", "0.0"), ("c", "1.0")]
    assert summary["notes"] == []
    summary, _ = run_evaluate(tmp_path / "out", reference, first / "fold_0", second)
    assert [model["title"] for model in summary["models"].values()] == ["nnU-Net (3d_fullres)", "nnU-Net (2d)"]
    assert summary["notes"][0] == "The folds validated on 2 of the 3 reference cases."
    assert "optimistically biased" in run_evaluate(tmp_path / "out", reference, first / "fold_all")[0]["notes"][0]
    command = ["evaluate", str(reference), str(first), str(second), "-o", str(tmp_path / "out")]
    assert main(command) == 1
    assert "no prediction for 1 of 3 cases: b" in capsys.readouterr().err
    write_validation(second, 1, {"a": MASK, "b": MASK})
    assert main(command) == 1
    assert "are the same case" in capsys.readouterr().err


@pytest.mark.parametrize("liver", [1, [1, 2]])
def test_evaluate_reports_burden_once_and_no_lesions_for_organs(tmp_path, liver):
    spleen = create_box((8, 8, 8), (3, 3, 3), value=3)
    reference = write_masks(tmp_path / "labelsTs", {"a": MASK + spleen})
    model = write_masks(tmp_path / "model", {"a": np.minimum(MASK, 1) + create_box((3, 3, 3), (2, 2, 3)) + spleen})
    write_labels(tmp_path, liver=liver, tumor=2, spleen=3)
    summary, rows = run_evaluate(tmp_path / "out", reference, model)
    assert summary["organs"] == {"liver": ["tumor"], "spleen": []}
    expected = {"reference": 8 / 120, "predicted": 12 / 120, "rmse": 4 / 120}
    assert summary["models"]["model"]["tumor_burden"] == {"liver": pytest.approx(expected)}
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    lesion_table = page.partition('<table id="lesions">')[2].partition("</table>")[0]
    assert [name in lesion_table for name in ("liver", "tumor", "spleen")] == [False, True, False]
    assert (page.count("tumor in liver"), "VOE" in page, "not a medical device" in page) == (1, False, True)
    assert {"voe", "rvd", "kappa", "mssd", "burden_reference", "lesions_found_small"} <= rows[0].keys()
    summary, _ = run_evaluate(tmp_path / "out", reference, model, "--organs")
    assert (summary["organs"], summary["models"]["model"]["tumor_burden"]) == ({}, {})


def test_evaluate_prefers_recorded_label_profiles(tmp_path):
    masks = write_masks(tmp_path / "masks", {"a": create_box((2, 2, 2), (4, 4, 4))})
    write_labels(masks, region=1)
    arguments = tmp_path / "out", masks, masks, "-djfile", masks / "dataset.json"
    assert run_evaluate(*arguments)[0]["organs"] == {}
    write_json(masks / ".nnunet-ext" / "label_profiles", {"region": {"presence": 1.0, "size_ratio": 1.5}})
    assert run_evaluate(*arguments)[0]["organs"] == {"region": []}


def test_evaluate_excludes_ignored_voxels_everywhere(tmp_path):
    sparse = MASK.copy()
    sparse[4:] = 3
    reference, model = write_masks(tmp_path / "labelsTr", {"a": sparse}), write_masks(tmp_path / "model", {"a": MASK})
    write_labels(tmp_path, liver=1, tumor=2, ignore=3)
    summary, _ = run_evaluate(tmp_path / "out", reference, model)
    scores = summary["models"]["model"]
    assert (summary["labels"], scores["mean_dice"]) == ({"1": "liver", "2": "tumor"}, 1)
    assert scores["tumor_burden"]["liver"] == pytest.approx({"reference": 4 / 60, "predicted": 4 / 60, "rmse": 0})
