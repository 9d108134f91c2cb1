"""No call loses a file that it did not write, or attributes a mask to the wrong scan or model."""

import json
import os
import shutil
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

import nnunet_ext
from nnunet_ext.formats import digests
from nnunet_ext.inference.jobs import output_directory, pipeline
from nnunet_ext.utils import digest_cache
from tests.imaging.builders import SECRET, make_ct_slices, save_dicom, save_image
from tests.inference.builders import LABELS, make_model, make_scan, read_statuses, read_table, read_voxels, run_predict

STORED = Path(__file__).with_name("stored")


def predict_fast(model, source, out, *flags):
    return run_predict(model, source, out, "--fast", *flags)


def read_result_files(out):
    return {path: path.read_bytes() for pattern in ("*.gz", "*.json", "*/*.png") for path in out.glob(pattern)}


def assert_rows_extend(rows, stored_rows):
    """The first row is an organ's, which no longer counts lesions."""
    stored_rows[0] |= {"lesions": "", "largest_diameter_mm": ""}
    assert all(row.items() > stored.items() for row, stored in zip(rows, stored_rows, strict=True))


@pytest.fixture
def finished(model, scans, out):
    assert predict_fast(model, scans, out) == 0
    return read_result_files(out)


@pytest.fixture
def upstream_files(model, scans, out):
    """As nnUNetv2_predict leaves a directory, with a mask that may have been edited since."""
    save_image(np.ones((11, 24, 36), np.uint8), out / "a.nii.gz")
    (out / "predict_from_raw_data_args.json").write_text(json.dumps({"list_of_lists_or_source_folder": str(scans)}))
    for name in ("plans.json", "dataset.json"):
        shutil.copy(model / name, out)
    return read_result_files(out)


def test_predict_failure_keeps_previous_result(tmp_path, model, scans, out, finished, capsys):
    rows = read_table(out / "volumes.csv")
    assert predict_fast(make_model(tmp_path, channels=("T1", "T2")), scans, out) == 1
    assert read_result_files(out) == finished
    assert [(row["status"], row["voxels"]) for row in read_table(out / "volumes.csv")] == [
        ("outdated", row["voxels"]) for row in rows
    ]
    assert (predict_fast(model, scans, out), read_table(out / "volumes.csv")) == (0, rows)
    assert "done already" in capsys.readouterr().err


def test_predict_on_full_disk_keeps_previous_result(model, scans, out, finished, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device", str(out / "x"))

    monkeypatch.setattr(pipeline.Scan, "write_mask", raise_disk_full)
    assert predict_fast(model, scans, out, "--fill_holes", "--save_probabilities") == 1
    assert (read_result_files(out), list(out.glob("*.npz"))) == (finished, [])
    assert read_statuses(out) == {"a": "x: No space left on device."}


@pytest.mark.parametrize("name", ["plans.json", "a.png", "a.nii.gz", "volumes.csv"])
def test_predict_recovers_from_kill_during_commit(model, scans, out, finished, name, monkeypatch):
    def replace_and_interrupt(source, target):
        os.replace(source, target)
        if target.name == name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(output_directory, "replace_file", replace_and_interrupt)
        assert predict_fast(model, scans, out, "--largest_component") == 130
    is_unfinished = name.startswith("a.")
    assert read_statuses(out) == {"a": "unfinished" if is_unfinished else "ok"}
    assert predict_fast(model, scans, out, *["--continue_prediction"] * is_unfinished) == 0
    assert (read_result_files(out), (out / "previous").exists()) == (finished, False)


@pytest.mark.parametrize("flags", [[], ["--continue_prediction"]])
def test_predict_rejects_name_collision_and_recognizes_moved_scan(tmp_path, model, scans, out, finished, flags, capsys):
    other = save_image(make_scan(seed=1), tmp_path / "other" / "a_0000.nii.gz")
    assert predict_fast(model, other, out, *flags) == 1
    assert "mask of another scan" in capsys.readouterr().err
    assert predict_fast(model, scans.rename(tmp_path / "moved"), out, *flags) == 0
    assert ("done already" in capsys.readouterr().err, read_result_files(out)) == (True, finished)
    assert read_table(out / "sources.csv")[0]["source"] == str(tmp_path / "moved" / "a_0000.nii.gz")


def test_predict_detects_changed_detached_voxels(tmp_path, model, out):
    for seed in (0, 1):
        assert (
            predict_fast(
                model, save_image(make_scan(seed=seed), tmp_path / "in" / "a.mhd"), out, "--continue_prediction"
            )
            == 0
        )
        shutil.copy(out / "a.nii.gz", tmp_path / f"{seed}.nii.gz")
    assert (read_voxels(tmp_path / "0.nii.gz") != read_voxels(tmp_path / "1.nii.gz")).any()


def test_predict_separates_series_with_equal_or_empty_uids(tmp_path, model, out):
    def predict_series(name, seed, uid):
        (tmp_path / name).mkdir()
        for index, dataset in enumerate(
            make_ct_slices(make_scan(seed=seed), StudyInstanceUID=uid, SeriesInstanceUID=uid)
        ):
            dataset.SOPInstanceUID, dataset.preamble = uid and f"{uid}.{index}", bytes(128)
            dataset.save_as(tmp_path / name / str(index))
        return predict_fast(model, tmp_path / name, out)

    assert [
        predict_series("a", 0, ""),
        predict_series("b", 1, ""),
        predict_series("c", 2, "1.2"),
        predict_series("d", 3, "1.2"),
    ] == [0, 0, 0, 1]
    assert list(read_statuses(out).values()) == ["ok"] * 3


def test_predict_never_replaces_upstream_masks(tmp_path, model, scans, out, upstream_files):
    assert predict_fast(model, scans, out) == 1
    assert predict_fast(model, save_image(make_scan(seed=1), tmp_path / "other" / "a_0000.nii.gz"), out, "--c") == 1
    save_image(make_scan(seed=1), scans / "b.nii.gz")
    assert predict_fast(make_model(tmp_path, "2d", patch=(16, 16)), scans, out, "--c") == 0
    assert read_statuses(out) == {"a": "kept", "b": "ok"}
    assert read_result_files(out).items() > upstream_files.items()


@pytest.mark.parametrize("previous", ["upstream_files", "finished"])
@pytest.mark.parametrize("length", [0, 60])
def test_predict_replaces_truncated_mask(model, scans, out, previous, length, request):
    (out / "a.nii.gz").write_bytes(request.getfixturevalue(previous)[out / "a.nii.gz"][:length])
    assert (predict_fast(model, scans, out, "--continue_prediction"), read_statuses(out)) == (0, {"a": "ok"})
    assert len(np.unique(read_voxels(out / "a.nii.gz"))) == 3


@pytest.mark.parametrize("mask", [np.ones((9, 9, 9), np.uint8), np.full((11, 24, 36), 7, np.uint8)])
def test_continue_prediction_rejects_mask_of_other_scan(model, scans, out, mask):
    save_image(mask, out / "a.nii.gz")
    assert predict_fast(model, scans, out, "--continue_prediction") == 1
    assert [path.name for path in out.iterdir()] == ["a.nii.gz"]


@pytest.mark.parametrize("previous", ["upstream_files", "finished"])
def test_predict_rejects_directory_with_other_labels(tmp_path, scans, out, previous, request):
    before = request.getfixturevalue(previous)
    swapped = make_model(tmp_path, dataset={"labels": LABELS | {"organ": 2, "lesion": 1}})
    assert (predict_fast(swapped, scans, out, "--continue_prediction"), predict_fast(swapped, scans, out)) == (1, 1)
    assert read_result_files(out) == before


def test_predict_admits_only_parts_of_one_job_concurrently(tmp_path, model, scans, out, monkeypatch):
    other, run, results = make_model(tmp_path, folds=(0, 1)), pipeline.Pipeline.predict_cases, []
    save_image(make_scan(seed=1), scans / "b.nii.gz")

    def run_concurrently(self, cases):
        monkeypatch.setattr(pipeline.Pipeline, "predict_cases", run)
        results.extend(predict_fast(each, scans, out, "-num_parts", 2, "-part_id", 1) for each in (other, model))
        return run(self, cases)

    monkeypatch.setattr(pipeline.Pipeline, "predict_cases", run_concurrently)
    assert (predict_fast(model, scans, out, "-num_parts", 2), results) == (0, [1, 0])
    (out / ".nnunet-ext" / "replace_and_interrupt.running").touch()
    assert predict_fast(other, scans / "b.nii.gz", out) == 0
    assert len({row["model"] for row in read_table(out / "volumes.csv")}) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="the whole path would be too long")
def test_predict_truncates_long_case_name(model, scans, out):
    save_image(make_scan(), scans / "b.nii").rename(scans / f"{'x' * 251}.nii")
    assert (predict_fast(model, scans, out), list(read_statuses(out).values())) == (0, ["ok", "ok"])


def test_predict_omits_directories_from_shareable_files(tmp_path, model, capsys):
    directory, out = tmp_path / f"{SECRET}'s \\ scans", tmp_path / f"masks of {SECRET}"
    save_image(make_scan() + 1024, directory / "offset.nii.gz")
    save_image(make_scan(), directory / "lost.mhd").with_suffix(".raw").unlink()
    (directory / "link.nii").symlink_to(tmp_path / SECRET)
    (save_dicom(make_ct_slices(make_scan()), directory / SECRET, "Li") / "Li0").write_bytes(bytes(9))
    with zipfile.ZipFile(directory / "all.zip", "w") as archive:
        archive.writestr(f"{SECRET}.zip", "broken")
    assert predict_fast(model, directory, out) == 1
    assert [row["status"] for row in read_table(out / "volumes.csv")] == ["failed"] * 5
    shared = [capsys.readouterr().err, (out / "volumes.csv").read_text(), (out / "index.html").read_text()]
    assert not any(word in text for text in shared for word in (SECRET, "Li0", str(tmp_path)))
    assert all(SECRET in row["detail"] for row in read_table(out / "sources.csv"))


@pytest.mark.parametrize("name", ["index.html", "volumes.csv", "lesions.csv", "overlays/a.png", "pages/a.html"])
def test_predict_does_not_replace_edited_file(model, scans, out, finished, name, capsys):
    (out / name).write_text("mine")
    assert (predict_fast(model, scans, out, "--fill_holes"), (out / name).read_text()) == (1, "mine")
    assert f"{out / name} would be replaced" in capsys.readouterr().err


def test_predict_does_not_replace_edited_seg(tmp_path, model, out):
    series = save_dicom(make_ct_slices(make_scan()), tmp_path / "series")
    assert predict_fast(model, series, out) == 0
    (path,) = (out / "dicom_seg").iterdir()
    seg = pydicom.dcmread(path)
    seg.PixelData = bytes(len(seg.PixelData))
    seg.save_as(path)
    edited = path.read_bytes()
    copy = shutil.copytree(series, tmp_path / "copy", copy_function=shutil.copy)
    assert (predict_fast(model, copy, out), predict_fast(model, copy, out, "--fill_holes")) == (0, 1)
    assert path.read_bytes() == edited


def test_predict_keeps_table_that_is_written_during_call(model, scans, out, monkeypatch):
    def write_and_measure(self, cases):
        (out / "volumes.csv").write_text("mine")

    monkeypatch.setattr(pipeline.Pipeline, "measure_cases", write_and_measure)
    assert (predict_fast(model, scans, out), (out / "previous" / "1" / "volumes.csv").read_text()) == (0, "mine")


def test_predict_archives_results_of_other_scan_at_same_path(model, scans, out, finished):
    save_image(make_scan((12, 20, 30), seed=1), scans / "a_0000.nii.gz")
    assert (predict_fast(model, scans, out), read_voxels(out / "a.nii.gz").shape) == (0, (12, 20, 30))
    for name in ("a.nii.gz", "overlays/a.png"):
        assert (out / "previous" / "1" / name).read_bytes() == finished[out / name]
    assert predict_fast(model, scans, out, "--fill_holes") == 0
    assert [path.name for path in (out / "previous").iterdir()] == ["1"]


def test_predict_separates_scans_of_equal_name_size_and_time(tmp_path, model, out):
    files = [save_image(make_scan(seed=seed), tmp_path / str(seed) / "ct.nii") for seed in (0, 1)]
    for file in files:
        os.utime(file, (10**9, 10**9))
    assert [predict_fast(model, file, out) for file in files] == [0, 1]


def test_predict_does_not_claim_overwritten_mask(model, scans, out, finished):
    save_image(np.ones((11, 24, 36), np.uint8), out / "a.nii.gz")
    assert predict_fast(model, save_image(make_scan(seed=1), scans.with_name("more") / "b.nii.gz"), out) == 0
    assert [(row["status"], row["voxels"], row["model"]) for row in read_table(out / "volumes.csv")[:1]] == [
        ("kept", "", "")
    ]

    outcome = nnunet_ext.predict(scans, out, model, nnunet_ext.Settings(fast=True))
    rows = read_table(out / "volumes.csv")[:2]
    assert (outcome.kept, [(row["status"], row["voxels"], row["model"]) for row in rows]) == (
        ["a"],
        [("kept", "9504", ""), ("kept", "0", "")],
    )
    assert "Dataset007" not in (out / "pages" / "a.html").read_text(encoding="utf-8")

    (out / "a.nii.gz").write_bytes(finished[out / "a.nii.gz"])
    assert (predict_fast(model, scans, out), read_statuses(out)) == (0, {"a": "ok", "b": "ok"})


@pytest.mark.upstream
def test_predict_recognizes_masks_of_nnunetv2_predict(tmp_path, scans, out, monkeypatch):
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    def run_upstream(output):
        argv = f"-d 7 -c 3d_fullres -f 1 -device cpu -npp 0 -nps 0 --disable_tta -i {scans} -o {output}"
        monkeypatch.setattr(sys, "argv", ["nnUNetv2_predict", *argv.split()])
        predict_entry_point()
        return (output / "a.nii.gz").read_bytes()

    model, other = make_model(tmp_path / "results", folds=(0, 1)), tmp_path / "other"
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert predict_fast(model, scans, out, "-f", 0) == 0
    for output, flags in ((out, []), (other, ["--continue_prediction"])):
        mask = run_upstream(output)
        assert [predict_fast(model, scans, output, *each) for each in (["-f", 1], ["-f", 0, *flags])] == [1, 0]
        assert ((output / "a.nii.gz").read_bytes(), read_statuses(output)) == (mask, {"a": "kept"})


def test_predict_measures_edited_png_mask(tmp_path, scans, out):
    options = {"plans": {"image_reader_writer": "NaturalImage2DIO"}, "dataset": {"file_ending": ".png"}}
    model, mask = make_model(tmp_path, "2d", patch=(16, 16), channels="RGB", **options), np.zeros((20, 30), np.uint8)
    Image.fromarray((make_scan((20, 30, 3)) // 8 + 128).astype(np.uint8)).save(scans / "a_0000.png")
    assert predict_fast(model, scans, out) == 0
    mask[2:8, 2:8] = 2
    Image.fromarray(mask).save(out / "a.png")
    assert (predict_fast(model, scans, out), read_statuses(out)) == (0, {"a": "kept"})
    assert [(row["voxels"], row["long_axis_mm"]) for row in read_table(out / "lesions.csv")] == [("36", "")]


def test_predict_accepts_ignore_label_in_edited_mask(tmp_path, scans, out):
    model = make_model(tmp_path, dataset={"labels": LABELS | {"ignore": 3}})
    assert predict_fast(model, scans, out) == 0
    save_image(np.full((11, 24, 36), 3, np.uint8), out / "a.nii.gz")
    assert (predict_fast(model, scans, out), [row["voxels"] for row in read_table(out / "volumes.csv")]) == (
        0,
        ["0", "0"],
    )


def test_predict_ignores_appledouble_files(model, scans, out, finished, capsys):
    for path in [*out.rglob("*"), *scans.iterdir()]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(99))
    assert (predict_fast(model, scans, out), read_statuses(out)) == (0, {"a": "ok"})
    assert "done already" in capsys.readouterr().err


def test_predict_rerun_reads_no_unchanged_image(model, scans, out, monkeypatch):
    monkeypatch.setattr(digest_cache, "_is_recent", lambda status: False)
    assert predict_fast(model, scans, out) == 0
    monkeypatch.setattr(digests, "read_stored_channels", None)
    monkeypatch.setattr(pipeline, "read_scan", None)
    assert predict_fast(model, scans, out) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 4}', "Upgrade"),
        ('{"format": 3}', "corrupt"),
        ("[]", "corrupt"),
        ('{"format": 3, "case": "a", "source": "", "status": "ok", "files": {"../x": []}}', "outside"),
    ],
)
def test_predict_rejects_invalid_record(model, scans, out, content, message, capsys):
    (out / ".nnunet-ext").mkdir(parents=True)
    (out / ".nnunet-ext" / "a.json").write_text(content)
    assert (predict_fast(model, scans, out), message in capsys.readouterr().err) == (1, True)


def test_predict_migrates_manifest_format_1(tmp_path, capsys):
    """Release 0.1.0 wrote the directory with ``--fast``. checksum.txt has its checksum of model and settings."""
    shutil.unpack_archive(STORED / "release_0.1.0.zip", tmp_path)
    model, scans, out = tmp_path / "model.zip", tmp_path / "scans", tmp_path / "masks"
    before, rows = read_result_files(out), read_table(out / "volumes.csv")
    assert predict_fast(model, scans / "a_0000.nii.gz", tmp_path / "again") == 0
    assert np.mean(read_voxels(tmp_path / "again" / "a.nii.gz") == read_voxels(out / "a.nii.gz")) > 0.999

    # A record's checksum ends with the paths and times of its scan, which unpacking has changed.
    file, status = out / ".nnunet-ext" / "a.json", (scan_file := scans / "a_0000.nii.gz").stat()
    state = ascii([(str(scan_file), status.st_size, status.st_mtime_ns)]).encode()
    inputs = zlib.crc32(state, int((tmp_path / "checksum.txt").read_text()))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"source": str(scan_file), "inputs": inputs}))
    assert (predict_fast(model, scan_file, out), read_result_files(out)) == (0, before)
    assert "done already" in capsys.readouterr().err
    now = read_table(out / "volumes.csv")
    assert_rows_extend(now[:2], rows[:2])
    assert now[2]["error"].startswith("b.nii.gz is not in Hounsfield")
    assert (run_predict(model, scan_file, out), read_statuses(out)["a"]) == (0, "ok")
    assert read_result_files(out) != before


def test_predict_migrates_manifest_format_2(tmp_path, capsys):
    """Format 2 identifies a scan by its bytes, so the record is valid wherever the files are unpacked."""
    shutil.unpack_archive(STORED / "with_records.zip", tmp_path)
    model, scans, out = tmp_path / "model.zip", tmp_path / "scans", tmp_path / "masks"
    before, rows = read_result_files(out), read_table(out / "volumes.csv")
    table = (out / "volumes.csv").read_bytes()
    assert (predict_fast(model, scans, out), read_result_files(out)) == (0, before)
    assert_rows_extend(read_table(out / "volumes.csv"), rows)
    assert (out / "previous" / "1" / "volumes.csv").read_bytes() == table  # No digest tells whether it was edited.
    assert all(row["long_axis_mm"] for row in read_table(out / "lesions.csv"))
    assert "done already" in capsys.readouterr().err
    assert predict_fast(model, scans, tmp_path / "again") == 0
    assert np.mean(read_voxels(tmp_path / "again" / "a.nii.gz") == read_voxels(out / "a.nii.gz")) > 0.99
