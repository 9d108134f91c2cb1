"""Preprocessed data and folds are reused exactly when the content from which they were made is unchanged."""

import gzip
import os
import random
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_ext.datasets.fold_provenance import FoldProvenance, record_final_weights
from nnunet_ext.datasets.preprocessed_data import PreprocessedData
from nnunet_ext.datasets.training_setup import prepare_dataset, resolve_split
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import is_validation_current, read_fold_record, record_validation
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.imaging.hounsfield import compute_scan_intensities
from nnunet_ext.preprocessing.dataset import preprocess_dataset
from nnunet_ext.upstream.preprocessed_cases import open_case_arrays, read_case_properties
from nnunet_ext.utils import digest_cache, files
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.preprocessing.builders import delete_records, edit_json, read_files, rewrite_images, write_raw

STORED = Path(__file__).with_name("stored")


def open_data(dataset, plans_name="nnUNetPlans", configuration="2d"):
    return PreprocessedData(dataset.preprocessed, read_json(dataset.preprocessed / f"{plans_name}.json"), configuration)


def open_fold(dataset, fold=0, model="Any__nnUNetPlans__2d", **options):
    _, plans_name, configuration = model.split("__")
    plans, dataset_json = (read_json(dataset.preprocessed / f"{name}.json") for name in (plans_name, "dataset"))
    return FoldProvenance(dataset.results / model / f"fold_{fold}", plans, configuration, dataset_json, **options)


def simulate_training(dataset, fold=0, is_recorded=True, **options):
    """Leave the files of a finished training, with or without a record."""
    directory = dataset.results / "Any__nnUNetPlans__2d" / f"fold_{fold}"
    directory.mkdir(parents=True)
    if is_recorded:
        open_fold(dataset, fold, **options).record_start()
    (directory / "checkpoint_final.pth").write_bytes(b"weights")
    for source, target in (("nnUNetPlans.json", "plans.json"), ("dataset.json", "dataset.json")):
        shutil.copyfile(dataset.preprocessed / source, directory.parent / target)
    return directory


def edit_voxel(file, value=None):
    """Change one voxel, and keep the file's modification time."""
    image, status = sitk.ReadImage(file), file.stat()
    index = tuple(size // 2 for size in image.GetSize())
    image[index] = (image[index] + 1) % 2 if value is None else value
    sitk.WriteImage(image, file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def recompress_file(file, level=1):
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()), level))


def add_case(dataset, name):
    for source, target in (("imagesTr/toy_1_0000", f"imagesTr/{name}_0000"), ("labelsTr/toy_1", f"labelsTr/{name}")):
        shutil.copyfile(dataset.raw / f"{source}.nii.gz", dataset.raw / f"{target}.nii.gz")


def read_content(dataset):
    """The oracle: each raw file's voxels and spacing, read by SimpleITK alone."""
    images = {file.name: sitk.ReadImage(file) for file in dataset.raw.glob("*Tr/[!.]*")}
    return {name: (sitk.GetArrayFromImage(image).tobytes(), image.GetSpacing()) for name, image in images.items()}


def apply_operation(dataset, operation, generator):
    paths = sorted(dataset.raw.glob("*Tr/[!.]*"))
    file = generator.choice(paths)
    if operation == "copy":
        shutil.copyfile(file, copy := file.with_name(".copy"))
        copy.replace(file)
    elif operation == "touch":
        os.utime(file, (generator.randrange(2**31),) * 2)
    elif operation == "recompress":
        recompress_file(file, generator.randrange(10))
    elif operation == "edit":
        edit_voxel(file)
    elif operation == "swap":
        first, second = generator.sample(range(3), 2)
        for one, other in ((paths[first], paths[second]), (paths[3 + first], paths[3 + second])):
            spare = one.replace(one.with_name(".spare"))
            other.replace(one)
            spare.replace(other)
    elif operation == "appledouble":
        target = generator.choice([path for root in vars(dataset).values() for path in sorted(root.rglob("[!.]*"))])
        target.with_name(f"._{target.name}").write_bytes(b"\0\5\x16\7")
    else:
        number = int(dataset.raw.name[7:10]) + 1
        for name, directory in vars(dataset).items():
            setattr(dataset, name, shutil.copytree(directory, directory.with_name(f"Dataset{number:03d}_Copy")))
            shutil.rmtree(directory)


@pytest.mark.parametrize("seed", range(3))
def test_reuse_follows_content_through_random_operations(toy, seed):
    generator = random.Random(seed)
    edit_json(toy.preprocessed / "nnUNetPlans.json", lambda plans: plans["configurations"]["2d"].update(batch_size=3))
    (toy.raw / "groups.csv").write_text("case,patient\ntoy_0,A\ntoy_1,A\n")
    (toy.preprocessed / "notes.txt").write_text("mine")
    splits, fold = read_json(toy.preprocessed / "splits_final.json"), simulate_training(toy).name
    trained = preprocessed = read_content(toy)
    for operation in generator.choices(["copy", "touch", "recompress", "edit", "swap", "appledouble", "move"], k=14):
        apply_operation(toy, operation, generator)
        content = read_content(toy)
        assert bool(open_data(toy).find_changes(RawDatasetIndex(toy.raw))) == (content != preprocessed), operation
        if generator.random() < 0.5:
            (marker := open_data(toy).directory / ".nnunet-ext" / "marker").touch()
            preprocess_dataset(toy.raw.name, ["2d"])
            assert marker.exists() == (content == preprocessed), operation
            assert open_data(toy).is_current(RawDatasetIndex(toy.raw))
            preprocessed = content
        # The mask of the validation case, toy_2, may be corrected.
        if any(content[name] != trained[name] for name in content.keys() - {"toy_2.nii.gz"}):
            with pytest.raises(UserError, match=f"{fold} was trained with other"):
                open_fold(toy).validate_current()
        else:
            open_fold(toy).validate_current()
    assert open_data(toy).configuration["batch_size"] == 3
    assert read_json(toy.preprocessed / "splits_final.json") == splits
    assert (toy.preprocessed / "notes.txt").read_text() == "mine"
    assert (toy.raw / "groups.csv").read_text() == "case,patient\ntoy_0,A\ntoy_1,A\n"


def test_rerun_reads_no_unchanged_scan(toy, monkeypatch):
    monkeypatch.setattr(digest_cache, "_is_recent", lambda status: False)
    preprocess_dataset(7)
    monkeypatch.delattr("nnunet_ext.formats.digests.read_stored_channels")
    preprocess_dataset(7)
    simulate_training(toy)


def test_preprocess_rewrites_truncated_data(toy):
    (file := open_data(toy).directory / "toy_1.b2nd").write_bytes(b"")
    preprocess_dataset(7, ["2d"])
    assert file.stat().st_size


@pytest.mark.parametrize("kind", ["images", "masks"])
def test_record_start_compares_unrecorded_data_with_raw_cases(toy, kind):
    delete_records(toy.preprocessed)
    file = toy.raw / {"images": "imagesTr/toy_1_0000.nii.gz", "masks": "labelsTr/toy_1.nii.gz"}[kind]
    original = file.read_bytes()
    edit_voxel(file)
    with pytest.raises(UserError, match=rf"changed: {kind} \(toy_1.*preprocess -d Dataset007_Toy -c 2d"):
        open_fold(toy).record_start()
    file.write_bytes(original)
    recompress_file(file)
    simulate_training(toy)
    assert open_data(toy).record.is_complete


def test_record_start_accepts_unrecorded_data_with_wrong_mask_header(toy):
    delete_records(toy.preprocessed)
    for directory, pattern in ((toy.raw, "labelsTr/toy_1*"), (toy.preprocessed, "gt_*/toy_1*")):
        rewrite_images(directory, pattern, lambda mask: mask.SetOrigin((50, 0, 0)))
    assert read_fold_record(simulate_training(toy)).facts.cases_measured == 2


@pytest.mark.parametrize("has_records", [True, False])
def test_record_start_rejects_added_case(toy, has_records):
    if not has_records:
        delete_records(toy.preprocessed)
    add_case(toy, "new")
    with pytest.raises(UserError, match=r"added cases \(new\)"):
        open_fold(toy, "all").record_start()


def test_generated_splits_follow_added_cases_until_a_model_exists(toy):
    for directory in (toy.raw, toy.preprocessed):
        (directory / "splits_final.json").unlink()
    preprocess_dataset(7, ["2d"])
    add_case(toy, "fourth")
    preprocess_dataset(7, ["2d"])
    assert len(splits := read_json(toy.preprocessed / "splits_final.json")) == 4
    simulate_training(toy)
    add_case(toy, "fifth")
    preprocess_dataset(7, ["2d"])
    assert read_json(toy.preprocessed / "splits_final.json") == splits
    simulate_training(toy, 1)  # A further fold stays consistent with the first.
    with pytest.raises(UserError, match=r"1 cases were added .* in no fold: fifth"):
        open_fold(toy, model="Other__nnUNetPlans__2d").record_start()


def test_preprocess_marks_unrecorded_fold_as_outdated(toy):
    delete_records(toy.preprocessed)
    fold = simulate_training(toy, is_recorded=False)
    edit_voxel(toy.raw / "imagesTr" / "toy_0_0000.nii.gz")
    preprocess_dataset(7, ["2d"])
    with pytest.raises(UserError, match=r"changed: images \(toy_0"):
        open_fold(toy).validate_current()
    (fold / "checkpoint_final.pth").write_bytes(b"trained again")
    open_fold(toy).validate_current()


def test_trainer_identity_is_recorded_or_adopted(toy):
    identity = {"trainer_settings": {"learning_rate": 0.01}, "trainer_code": "a"}
    simulate_training(toy, **identity)
    simulate_training(toy, "all", is_recorded=False)
    open_fold(toy, "all", **identity).adopt_trainer()
    for fold in (0, "all"):
        open_fold(toy, fold).validate_current()
        with pytest.raises(UserError, match=r"trainer settings \(learning_rate: 0.01 -> 0.1\); trainer code"):
            open_fold(toy, fold, trainer_settings={"learning_rate": 0.1}, trainer_code="b").validate_current()


def test_records_of_weights_expire_when_weights_change(toy):
    fold = simulate_training(toy)
    write_json(fold / "validation" / "summary.json", {})
    assert is_validation_current(fold) is None
    record_final_weights(fold)
    record_validation(fold)
    os.utime(fold / "checkpoint_final.pth", (2**31, 2**31))
    assert read_fold_record(fold)
    assert is_validation_current(fold)
    (fold / "checkpoint_final.pth").write_bytes(b"other weights")
    assert (read_fold_record(fold), is_validation_current(fold)) == (None, False)


def test_fold_facts_describe_scans_and_sparse_masks(toy):
    write_raw(
        toy.raw.parent, labels={"background": 0, "a": 1, "ignore": 2}, overwrite_image_reader_writer="SimpleITKIO"
    )
    (toy.preprocessed / ".nnunet-ext" / "nnUNetPlans.json").unlink()
    (toy.preprocessed / "dataset_fingerprint.json").unlink()
    preprocess_dataset(7, ["2d"])
    facts = read_fold_record(simulate_training(toy)).facts
    # 11 x 10 x 8 voxels of label 1, of which 7 x 4 x 6 are ignored, and 7 x 4 x 2 further ignored voxels
    assert facts.volume_ml["a"] == pytest.approx((712 * 0.7**2 * 1.5e-3, 936 * 0.8**2 * 2.5e-3), rel=1e-4)
    assert (list(facts.label_profiles), facts.label_profiles["a"].presence) == (["a"], 1)
    scan = sitk.GetArrayFromImage(sitk.ReadImage(toy.raw / "imagesTr" / "toy_0_0000.nii.gz"))
    (profile,) = facts.intensity_profiles
    assert profile.accepts_scan(compute_scan_intensities(scan))
    assert not profile.accepts_scan(compute_scan_intensities(scan / 255))
    assert "toy" not in str(facts)


def test_prepare_dataset_corrects_copy_and_rejects_ambiguous_run(toy):
    copy = shutil.copytree(toy.preprocessed, toy.preprocessed.with_name("Dataset008_Copy"))
    with pytest.raises(UserError, match="Dataset008_Copy was copied or renamed from Dataset007_Toy"):
        prepare_dataset(read_json(copy / "nnUNetPlans.json"), "2d")
    for directory in (toy.preprocessed, copy):
        prepare_dataset(plans := read_json(directory / "nnUNetPlans.json"), "2d")
        assert plans["dataset_name"] == directory.name


def test_prepare_dataset_restores_data_after_kill_between_renames(toy, monkeypatch):
    directory = open_data(toy).directory
    before, replace_file = read_files(directory), files.replace_file
    killed = toy.preprocessed.with_name("killed")

    def copy_state_between_renames(source, target):
        replace_file(source, target)
        if source == directory:
            shutil.copytree(toy.preprocessed, killed)

    monkeypatch.setattr(files, "replace_file", copy_state_between_renames)
    edit_voxel(toy.raw / "imagesTr" / "toy_0_0000.nii.gz")
    preprocess_dataset(7, ["2d"])
    shutil.rmtree(toy.preprocessed)
    killed.rename(toy.preprocessed)
    prepare_dataset(read_json(toy.preprocessed / "nnUNetPlans.json"), "2d")
    assert read_files(directory) == before


@pytest.mark.parametrize("order", [("nnUNetPlans", "other"), ("other", "nnUNetPlans")])
def test_plans_with_one_data_identifier_keep_separate_data(toy, order):
    plans = read_json(toy.preprocessed / "nnUNetPlans.json") | {"plans_name": "other"}
    write_json(toy.preprocessed / "equal.json", plans | {"plans_name": "equal"})
    plans[INTENSITY_PROPERTIES_KEY]["0"]["mean"] += 5
    write_json(toy.preprocessed / "other.json", plans)
    for name in order:
        preprocess_dataset(7, ["2d"], plans_name=name)
    data = [open_data(toy, name) for name in ("nnUNetPlans", "equal", "other")]
    assert [each.directory.name for each in data] == ["nnUNetPlans_2d", "nnUNetPlans_2d", "other_2d"]
    assert all(each.is_current(RawDatasetIndex(toy.raw)) for each in data)


def test_groups_csv_rejects_leaking_splits(toy):
    (toy.raw / "groups.csv").write_text("case,patient\ntoy_0,Doe\ntoy_2,Doe\n")
    for run in (lambda: resolve_split(open_data(toy).directory, 0, list), lambda: preprocess_dataset(7)):
        with pytest.raises(UserError, match="validates on toy_2 after training on the same patients"):
            run()
    assert not any(b"doe" in content.lower() for content in read_files(toy.preprocessed / ".nnunet-ext").values())
    assert "doe" not in (toy.preprocessed / "nnunet_ext_cases.json").read_text().lower()
    (toy.raw / "groups.csv").write_text("case,patient\ntoy0,Doe\ntoy_2,Doe\n")
    with pytest.raises(UserError, match="lists 'toy0', which the dataset does not contain, and omits toy_0, toy_1"):
        preprocess_dataset(7)


OLD_MODEL = "nnUNetTrainerFast_1steps__small__3d_fullres"


@pytest.fixture
def old_dataset(nnunet_directories, tmp_path):
    """A dataset that release 0.1.0 converted, preprocessed and trained on under nnU-Net 2.8.1."""
    with zipfile.ZipFile(STORED / "release_0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    return SimpleNamespace(**{name[7:]: root / "Dataset001_Cohort" for name, root in nnunet_directories.items()})


@pytest.mark.parametrize("step", ["nothing", "recompress", "delete raw", "recompress, preprocess, delete raw"])
def test_format_1_records_accept_unchanged_content(old_dataset, step):
    prepare_dataset(read_json(old_dataset.preprocessed / "small.json"), "3d_fullres")
    for directory in (old_dataset.raw, old_dataset.preprocessed):
        assert "p0_a" not in (directory / "dataset.json").read_text()
        patients = DatasetJson.read(directory / "dataset.json").patients
        assert patients["p0_a"] == patients["p0_b"] != patients["p1_a"]
    for file in old_dataset.raw.glob("*Tr/*") if "recompress" in step else ():
        recompress_file(file, 0)
    if "preprocess" in step:
        preprocess_dataset(1, plans_name="small")
    if "delete raw" in step:
        shutil.rmtree(old_dataset.raw)
    open_fold(old_dataset, 0, OLD_MODEL).validate_current()
    open_fold(old_dataset, 1, OLD_MODEL).record_start()
    open_fold(old_dataset, 0, OLD_MODEL).record_start(resumed=True)


@pytest.mark.parametrize("name", ["imagesTr/p1_a_0000", "labelsTr/p1_a"])
def test_format_1_records_reject_changed_content(old_dataset, name):
    edit_voxel(old_dataset.raw / f"{name}.nii.gz")
    with pytest.raises(UserError, match=r"small_3d_fullres was created from other .*\(p1_a"):
        open_fold(old_dataset, 1, OLD_MODEL).record_start()
    open_fold(old_dataset, 0, OLD_MODEL).record_start(resumed=True)  # A fold that has started needs no raw data.
    preprocess_dataset(1, plans_name="small")
    with pytest.raises(UserError, match=r"fold_0 was trained with other .*\(p1_a"):
        open_fold(old_dataset, 1, OLD_MODEL).record_start()


@pytest.mark.upstream
def test_data_of_either_release_opens_under_installed_release(old_dataset):
    old = open_data(old_dataset, "small", "3d_fullres").directory
    expected = read_case_properties(old, "p2_a"), open_case_arrays(old, "p2_a")[0][:]
    for is_2_9_format in (False, True):
        if is_2_9_format:
            shutil.rmtree(old)
            shutil.unpack_archive(STORED / "nnunet_2.9.2_data.zip", old)
        prepare_dataset(read_json(old_dataset.preprocessed / "small.json"), "3d_fullres")
        open_fold(old_dataset, 1, OLD_MODEL).record_start()
        dataset = infer_dataset_class(str(old))(str(old))
        np.testing.assert_allclose(dataset.load_case("p2_a")[0][:], expected[1], atol=1e-5)
        if hasattr(dataset, "foreground_locations"):
            locations = dataset.foreground_locations.all_locations("p2_a", 1)
        else:
            locations = dataset.load_case("p2_a")[3]["class_locations"][1][:, 1:]
        assert sorted(locations.tolist()) == sorted(expected[0]["class_locations"][1][:, 1:].tolist())
        assert read_case_properties(old, "p2_a")["sitk_stuff"] == expected[0]["sitk_stuff"]
