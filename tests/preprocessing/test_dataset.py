import json
import shutil

import blosc2
import numpy as np
import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.cli import main
from nnunet_ext.datasets.preprocessed_data import PreprocessedData
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.preprocessing.dataset import preprocess_dataset, select_configurations
from nnunet_ext.upstream.preprocessed_cases import CaseWriter, read_case_properties
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.preprocessing.builders import delete_records, edit_json, read_files, rewrite_images, write_raw


@pytest.mark.upstream
def test_preprocess_matches_upstream_fingerprint_and_plans(toy, tmp_path, monkeypatch, sample_count):
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "upstream"))
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    extractor = DatasetFingerprintExtractor(7, 1)
    extractor.num_foreground_voxels_for_intensitystats = sample_count
    extractor.run()
    ExperimentPlanner(7).plan_experiment()
    files = list((tmp_path / "upstream").glob("*/*.json"))
    assert {file.name for file in files} == {file.name for file in toy.preprocessed.glob("*.json")}
    for file in files:
        upstream, actual = read_json(file), read_json(toy.preprocessed / file.name)
        if INTENSITY_PROPERTIES_KEY in upstream:
            assert actual.pop(INTENSITY_PROPERTIES_KEY)["0"] == pytest.approx(
                upstream.pop(INTENSITY_PROPERTIES_KEY)["0"], rel=1e-6
            )
        assert actual == upstream
    assert read_files(toy.preprocessed / "gt_segmentations") == read_files(toy.raw / "labelsTr")


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("options", "name", "configuration"),
    [
        ({}, "nnUNetPlans", "2d"),
        ({}, "nnUNetPlans", "3d_fullres"),
        ({"recipe": "tgunet"}, "nnUNetPlans_tgunet", "3d_fullres"),
    ],
)
def test_preprocess_matches_upstream_case_files(toy, tmp_path, options, name, configuration):
    preprocess_dataset(7, **options)
    plans = PlansManager(str(toy.preprocessed / f"{name}.json"))
    for case in ("toy_0", "toy_2"):
        actual, upstream = toy.preprocessed / f"{name}_{configuration}" / case, tmp_path / case
        files = [str(toy.raw / "imagesTr" / f"{case}_0000.nii.gz")], str(toy.raw / "labelsTr" / f"{case}.nii.gz")
        DefaultPreprocessor(False).run_case_save(
            str(upstream), *files, plans, plans.get_configuration(configuration), read_json(toy.raw / "dataset.json")
        )
        for suffix in (".b2nd", "_seg.b2nd"):
            actual_array, expected_array = (blosc2.open(f"{stem}{suffix}", mode="r") for stem in (actual, upstream))
            assert (actual_array.chunks, actual_array.blocks) == (expected_array.chunks, expected_array.blocks)
            np.testing.assert_allclose(actual_array[:], expected_array[:], atol=1e-5, strict=True)
        np.testing.assert_equal(*(read_case_properties(stem.parent, case) for stem in (actual, upstream)))
        assert {file.name for file in actual.parent.glob(f"{case}*")} == {
            file.name for file in tmp_path.glob(f"{case}*")
        }


def test_preprocess_follows_edited_plans(toy, capsys):
    file = toy.preprocessed / "nnUNetPlans.json"
    coarse = {"inherits_from": "3d_fullres", "spacing": [3, 1.4, 1.4], "data_identifier": "coarse"}
    edit_json(file, lambda plans: plans["configurations"].update(coarse=coarse))
    before = file.read_bytes()
    assert main(["preprocess", "-d", "7", "-c", "coarse", "3d_lowres"]) == 0
    assert file.read_bytes() == before
    assert blosc2.open(toy.preprocessed / "coarse" / "toy_0.b2nd", mode="r").shape == (1, 7, 10, 8)
    output = capsys.readouterr()
    assert "nnUNetv2_train 7 coarse 0 -tr nnUNetTrainerFast -p nnUNetPlans\n" in output.out
    assert "Skipping 3d_lowres" in output.err


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"data_identifier": ".."}, "directory of its own"),
        ({"data_identifier": "gt_segmentations"}, "directory of its own"),
        ({"data_identifier": "nnUNetPlans_2d"}, "its own data_identifier"),
        ({"spacing": [0, 1, 1]}, "positive spacing"),
        ({"spacing": "1 mm"}, "spacing"),
        ({"spacing": [1e-3] * 3}, "more than the limit"),
        ({"inherits_from": "3d_fullres"}, "inherits from itself"),
        ({"inherits_from": "nothing"}, "nothing"),
        ({"normalization_schemes": ["CTNormalization"] * 2}, "1 channel"),
        ({"normalization_schemes": ["Mine"]}, "normalization Mine"),
        ({"resampling_fn_data": "mine"}, "resampling mine"),
        ({"preprocessor_name": "Mine"}, "nnUNetv2_preprocess"),
    ],
)
def test_preprocess_rejects_invalid_plans_without_writing(toy, entries, message):
    edit_json(
        toy.preprocessed / "nnUNetPlans.json", lambda plans: plans["configurations"]["3d_fullres"].update(entries)
    )
    before = read_files(toy.preprocessed)
    with pytest.raises(UserError, match=message):
        preprocess_dataset(7)
    assert read_files(toy.preprocessed) == before


def test_preprocess_recreates_plans_only_if_model_matches(toy):
    file, model = toy.preprocessed / "nnUNetPlans_tgunet.json", toy.results / "any__nnUNetPlans_tgunet__3d_fullres"
    preprocess_dataset(7, recipe="tgunet")
    (model / "fold_0").mkdir(parents=True)
    (model / "fold_0" / "checkpoint_latest.pth").touch()
    file.rename(model / "plans.json")
    preprocess_dataset(7, recipe="tgunet")
    file.unlink()
    edit_json(model / "plans.json", lambda plans: plans[INTENSITY_PROPERTIES_KEY]["0"].update(std=449.0))
    with pytest.raises(UserError, match="was trained with other plans"):
        preprocess_dataset(7, recipe="tgunet")
    assert not file.exists()


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (OSError("No space left on device"), 1)])
def test_preprocess_keeps_data_when_interrupted(toy, monkeypatch, has_data, failure, status):
    shutil.rmtree(toy.preprocessed / "nnUNetPlans_3d_fullres" / (".nnunet-ext" if has_data else ""))
    before, entries, write_case = read_files(toy.preprocessed), set(toy.preprocessed.iterdir()), CaseWriter.write_case

    def write_or_fail(writer, case, *arguments):
        if case == "toy_1":
            raise failure
        write_case(writer, case, *arguments)

    monkeypatch.setattr(CaseWriter, "write_case", write_or_fail)
    assert main(["preprocess", "-d", "7"]) == status
    assert (read_files(toy.preprocessed), set(toy.preprocessed.iterdir())) == (before, entries)


def test_preprocess_drops_removed_case(toy):
    for file in list(toy.raw.glob("*/toy_2*")):
        file.unlink()
    with pytest.raises(UserError, match="do not exist, such as toy_2"):
        preprocess_dataset(7)
    write_json(toy.raw / "splits_final.json", [{"train": ["toy_0"], "val": ["toy_1"]}])
    with pytest.raises(UserError, match="different folds"):
        preprocess_dataset(7)
    (toy.preprocessed / "splits_final.json").unlink()
    preprocess_dataset(7)
    assert not list(toy.preprocessed.rglob("toy_2*"))
    assert read_json(toy.preprocessed / "dataset.json")["numTraining"] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_preprocess_reencodes_dataset_json(toy, encoding):
    text = (toy.raw / "dataset.json").read_text()
    (toy.raw / "dataset.json").write_text(text, encoding, newline="\r\n")
    preprocess_dataset(7)
    assert json.loads((toy.preprocessed / "dataset.json").read_text("ascii")) == json.loads(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-c", "3D"], "one of 2d, 3d_fullres"), (["-p", "other"], "no other.json"), (["-np", "0"], "-np")],
)
def test_preprocess_rejects_invalid_options(toy, capsys, arguments, message):
    assert main(["preprocess", "-d", "7", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_select_configurations_adds_previous_stage():
    plans = {"configurations": {"2d": {}, "cascade": {"previous_stage": "low"}, "low": {}}}
    assert select_configurations(plans, ["cascade"]) == ["low", "cascade"]


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("change", ["median spacing", "range of the foreground", "kind of channels"])
def test_preprocess_rejects_drifted_plans(toy, change, has_records):
    if not has_records:
        delete_records(toy.preprocessed)
    if change == "median spacing":
        rewrite_images(toy.raw, "*Tr/*", lambda image: image.SetSpacing(np.multiply(image.GetSpacing(), 2)))
    elif change == "range of the foreground":
        rewrite_images(toy.raw, "imagesTr/*", lambda image: image + 1024)
    else:
        edit_json(toy.raw / "dataset.json", lambda json_data: json_data.update(channel_names={"0": "T2"}))
    for _ in range(2):
        with pytest.raises(UserError, match=f"no longer fits .*changed: {change}"):
            preprocess_dataset(7, ["2d"])
    (toy.preprocessed / ".nnunet-ext" / "nnUNetPlans.json").unlink()
    assert change == "kind of channels" or preprocess_dataset(7, ["2d"])


@pytest.mark.parametrize("has_records", [True, False])
def test_preprocess_after_mask_edit_outdates_other_configurations(toy, has_records):
    if not has_records:
        delete_records(toy.preprocessed)
    plans, fingerprint = (
        read_json(toy.preprocessed / f"{name}.json") for name in ("nnUNetPlans", "dataset_fingerprint")
    )
    rewrite_images(toy.raw, "labelsTr/toy_1*", lambda mask: mask == 2)
    preprocess_dataset(7, ["2d"])
    assert read_json(toy.preprocessed / "dataset_fingerprint.json") != fingerprint
    for raw in (None, RawDatasetIndex(toy.raw)):
        configurations = [PreprocessedData(toy.preprocessed, plans, name) for name in ("2d", "3d_fullres")]
        assert [data.find_changes(raw) for data in configurations] == [[], ["masks (toy_1)"]]


def test_preprocess_assigns_splits_by_patient_and_rejects_leak(toy):
    patients = {"toy_0": "a", "toy_1": "b", "toy_2": "a"}
    edit_json(toy.raw / "dataset.json", lambda json_data: json_data.update(nnunet_ext={"patients": patients}))
    for directory in (toy.raw, toy.preprocessed):
        (directory / "splits_final.json").unlink()
    preprocess_dataset(7, ["2d"])
    file = toy.preprocessed / "splits_final.json"
    assert [fold["val"] for fold in read_json(file)] == [["toy_0", "toy_2"], ["toy_1"]]
    assert "toy_0" not in (toy.preprocessed / "dataset.json").read_text() + (toy.raw / "dataset.json").read_text()
    edit_json(file, lambda folds: folds[1]["train"].append("toy_1"))
    with pytest.raises(UserError, match=r"Fold 1 .* both trains and validates on toy_1"):
        preprocess_dataset(7)


@pytest.mark.upstream(since="2.9")
def test_preprocess_matches_upstream_sampling_store(toy):
    from nnunetv2.preprocessing.sampling_locations.extract_sampling_locations import extract_case
    from nnunetv2.training.dataloading.foreground_locations import ForegroundLocations

    directory = toy.preprocessed / "nnUNetPlans_3d_fullres"
    assert not list(toy.preprocessed.rglob("*.pkl"))
    store = ForegroundLocations(str(directory))
    for case in ("toy_0", "toy_2"):
        shape, expected = extract_case(f"{directory / case}_seg.b2nd", None, [1, 2])
        actual = {key: np.ravel_multi_index(store.all_locations(case, key).T, shape) for key in (1, 2)}
        np.testing.assert_equal(actual, expected)


@pytest.mark.upstream
def test_preprocess_matches_upstream_plans_without_a_named_reader(nnunet_directories, monkeypatch):
    """It also strips the channel name, which nnU-Net does not, and writes folds for fewer than five cases."""
    raw = write_raw(nnunet_directories["nnUNet_raw"], channel_names={"0": "CT "}, orientation="SRA")
    directory = preprocess_dataset(7, ["2d"]).folder
    plans = read_json(directory / "nnUNetPlans.json")
    assert plans["configurations"]["2d"]["normalization_schemes"] == ["CTNormalization"]
    assert [fold["val"] for fold in read_json(directory / "splits_final.json")] == [["toy_0"], ["toy_1"], ["toy_2"]]
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    reader = ExperimentPlanner(7).determine_reader_writer()
    assert plans["image_reader_writer"] == reader.__name__
    assert reader is determine_reader_writer_from_dataset_json(read_json(raw / "dataset.json"))
