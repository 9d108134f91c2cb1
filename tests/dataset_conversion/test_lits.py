import itertools
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.dataset_conversion.downloads import (
    convert_dataset,
    get_conversion_error,
    make_abdomen,
    make_volume,
    read_case,
    read_cases_json,
    read_dataset_json,
    read_validation_folds,
    save_volume,
    to_array,
    to_lps_array,
    zip_directory,
)

LAYOUTS = {
    "official": ("Training Batch 1/volume-{}.nii", "Training Batch 1/segmentation-{}.nii"),
    "kaggle": ("part 2, été/volume_pt6/volume-{}.nii", "part 1/segmentations/segmentation-{}.nii"),
    "decathlon": ("Task03_Liver/imagesTr/liver_{}.nii.gz", "Task03_Liver/labelsTr/liver_{}.nii.gz"),
}
ORIENTATIONS = [
    "".join(order) for axes in itertools.product("LR", "PA", "SI") for order in itertools.permutations(axes)
]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "LiTS"


def write_case(source, case, layout="official", orientation="LPS", tumor=2):
    pairs = zip(make_abdomen(tumor), LAYOUTS[layout], strict=True)
    return [
        save_volume(sitk.DICOMOrient(make_volume(array), orientation), source / name.format(case))
        for array, name in pairs
    ]


def save_with_identity(array, path):
    """Save ``array`` with 1 mm spacing and RAS axes, regardless of its true geometry."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), path)


@pytest.mark.parametrize("zip_layout", ["none", "zip", "both"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_convert_lits_reads_published_layouts(source, nnunet_directories, capsys, layout, zip_layout):
    for case, orientation in enumerate(["LPS", "RAS", "LAS"]):
        volume, _ = write_case(source, case, layout, orientation)
        for system_file in (f"._{volume.name}", ".DS_Store", "Thumbs.db"):
            volume.with_name(system_file).write_text("system file")
    for directory in list(source.iterdir()) if zip_layout != "none" else []:
        zip_directory(directory)
        if zip_layout == "both":
            shutil.unpack_archive(f"{directory}.zip", source)
    before = sorted(source.rglob("*"))
    dataset = convert_dataset(nnunet_directories, "lits", *source.iterdir())

    assert dataset.name == "Dataset003_Liver"
    assert "Missing cases: 3-130" in capsys.readouterr().err
    assert sorted(source.rglob("*")) == before
    assert read_validation_folds(dataset) == [["liver_0"], ["liver_1"], ["liver_2"]]
    for case in range(3):
        np.testing.assert_array_equal(to_lps_array(read_case(dataset, f"liver_{case}", 0)), make_abdomen()[0])
        np.testing.assert_array_equal(to_lps_array(read_case(dataset, f"liver_{case}")), make_abdomen()[1])


@pytest.mark.upstream
def test_convert_lits_output_is_orientation_independent_for_upstream(source, nnunet_directories):
    from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    for case, orientation in enumerate(ORIENTATIONS, 60):
        _, label = write_case(source, case, orientation=orientation)
        save_volume(sitk.DICOMOrient(make_volume(make_abdomen()[1].astype(np.float32)), ORIENTATIONS[case % 48]), label)
    dataset = convert_dataset(nnunet_directories, "lits", source)
    reader = determine_reader_writer_from_dataset_json(read_dataset_json(dataset))
    for case in range(60, 108):
        files = [
            str(dataset / name) for name in (f"imagesTr/liver_{case}_0000.nii.gz", f"labelsTr/liver_{case}.nii.gz")
        ]
        assert check_cases(files[:1], files[1], 1, reader)
        for file, expected in zip(files, make_abdomen(), strict=True):
            np.testing.assert_array_equal(reader().read_images([file])[0][0], expected[:, ::-1, ::-1])


@pytest.mark.parametrize(
    ("slices", "spacing", "mirrored"), [(74, (0.742188, 0.742188, 2.5), False), (73, (1, 1, 1), True)]
)
def test_convert_lits_repairs_header_only_if_slice_count_matches(source, nnunet_directories, slices, spacing, mirrored):
    arrays = make_abdomen(slices=slices)
    for array, name in zip(arrays, LAYOUTS["decathlon"], strict=True):
        save_with_identity(array[:, ::-1], source / name.format(45))
    dataset = convert_dataset(nnunet_directories, "lits", source)
    for array, channel in zip(arrays, (0, None), strict=True):
        actual = read_case(dataset, "liver_45", channel)
        assert actual.GetSpacing() == pytest.approx(spacing)
        np.testing.assert_array_equal(to_lps_array(actual), array[..., ::-1] if mirrored else array)
    assert read_cases_json(dataset)["same_as"] == {"liver_45": "ircadb_18"}


def test_convert_lits_keeps_already_repaired_header(source, nnunet_directories):
    for array, name in zip(make_abdomen(slices=74), LAYOUTS["official"], strict=True):
        save_volume(make_volume(array), source / name.format(45))
    actual = read_case(convert_dataset(nnunet_directories, "lits", source), "liver_45")
    assert actual.GetSpacing() == pytest.approx((0.8, 0.8, 2.5))
    np.testing.assert_array_equal(to_lps_array(actual), make_abdomen(slices=74)[1])


def test_convert_lits_copies_geometry_to_label_only_in_known_cases(source, nnunet_directories, capsys):
    for case in (50, 60):
        _, label = write_case(source / str(case), case, orientation="LAS")
        save_with_identity(to_array(sitk.ReadImage(str(label))), label)
    assert "segmentation-60.nii is not aligned with the grid" in get_conversion_error(
        nnunet_directories, capsys, "lits", source
    )
    actual = read_case(convert_dataset(nnunet_directories, "lits", source / "50"), "liver_50")
    assert actual.GetSpacing() == pytest.approx((0.8, 0.8, 2.5))
    np.testing.assert_array_equal(to_lps_array(actual), make_abdomen()[1])


def test_convert_lits_labels_change_masks_but_not_folds(source, nnunet_directories):
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    for case in range(60, 70):
        write_case(source, case, tumor=4 * (case % 2))
    both, liver, tumor, regions = (
        convert_dataset(nnunet_directories, "lits", source, "--labels", labels, "-d", number)
        for number, labels in enumerate(("liver-tumour", "liver", "tumour", "regions"), 1)
    )
    assert (
        read_validation_folds(both)
        == read_validation_folds(liver)
        == read_validation_folds(tumor)
        == read_validation_folds(regions)
    )
    assert all(sorted(int(case[-1]) % 2 for case in fold) == [0, 1] for fold in read_validation_folds(both))
    assert read_dataset_json(liver)["labels"] == {"background": 0, "liver": 1}
    np.testing.assert_array_equal(to_array(read_case(liver, "liver_61")), make_abdomen()[1] > 0)
    assert read_dataset_json(tumor)["labels"] == {"background": 0, "tumour": 1}
    np.testing.assert_array_equal(to_array(read_case(tumor, "liver_61")), make_abdomen(4)[1] == 2)
    np.testing.assert_array_equal(to_array(read_case(regions, "liver_61")), make_abdomen(4)[1])
    manager = LabelManager(read_dataset_json(regions)["labels"], read_dataset_json(regions)["regions_class_order"])
    assert manager.foreground_regions == [(1, 2), (2,)]


def test_convert_lits_assigns_one_fold_per_patient(source, nnunet_directories, capsys):
    patients = [[6], [7, 8, 9, 10], [11], [14, 15], [22, 23]]
    for case in itertools.chain(*patients):
        write_case(source, case)
    dataset = convert_dataset(nnunet_directories, "lits", source)
    assert sorted(sorted(int(case[6:]) for case in fold) for fold in read_validation_folds(dataset)) == patients
    assert len(set(read_cases_json(dataset)["patients"].values())) == 5
    assert "there may be more" in capsys.readouterr().err


def test_convert_lits_omits_ircadb_and_writes_test_volumes(source, nnunet_directories):
    for case in (27, 28, 47, 48):
        write_case(source, case)
    save_volume(make_volume(make_abdomen()[0]), source / "test-volume-30.nii")
    save_volume(make_volume(make_abdomen()[0]), source / "imagesTs" / "liver_132.nii.gz")
    dataset = convert_dataset(nnunet_directories, "lits", source, "--without-ircadb")
    assert read_validation_folds(dataset) == [["liver_27"], ["liver_48"]]
    assert read_dataset_json(dataset)["numTraining"] == 2
    unlabeled = sorted(path.name for path in (dataset / "imagesTs").iterdir())
    assert unlabeled == ["liver_132_0000.nii.gz", "liver_test_30_0000.nii.gz"]


def test_convert_lits_copies_compressed_volumes_that_upstream_reads(source, nnunet_directories):
    unsheared, _ = write_case(source, 0, "decathlon")
    for array, name in zip(make_abdomen(), LAYOUTS["decathlon"], strict=True):
        sheared = np.diag([0.8, 0.8, 2.5, 1])
        sheared[1, 2] = 0.01
        nibabel.save(nibabel.Nifti1Image(array.T, sheared), source / name.format(1))
        nibabel.save(nibabel.Nifti1Image(array.T[..., None], np.eye(4)), source / name.format(2))
    scan, _ = write_case(source, 3, "decathlon")
    scan.rename(scan.with_name(scan.name.upper()))
    dataset = convert_dataset(nnunet_directories, "lits", source)
    assert (dataset / "imagesTr" / "liver_0_0000.nii.gz").read_bytes() == unsheared.read_bytes()
    for case in (1, 2, 3):
        scan, label = read_case(dataset, f"liver_{case}", 0), read_case(dataset, f"liver_{case}")
        np.testing.assert_array_equal(to_array(scan), make_abdomen()[0])
        assert scan.GetDirection() == pytest.approx(label.GetDirection(), abs=1e-6)


@pytest.mark.parametrize(
    ("corrupt_case", "expected_error"),
    [
        (lambda volume, label: volume.unlink(), "lacks the volume of case 1"),
        (lambda volume, label: label.unlink(), "lacks the segmentation of case 1"),
        (lambda volume, label: volume.write_bytes(volume.read_bytes()[:-9]), "volume-1.nii is truncated"),
        (lambda volume, label: label.write_bytes(b""), "segmentation-1.nii does not begin"),
        (lambda volume, label: save_volume(make_volume(make_abdomen()[1] * 3), label), "contains the value 6"),
        (lambda volume, label: save_volume(make_volume(make_abdomen()[1][1:]), label), "is not aligned with the grid"),
        (lambda volume, label: save_volume(make_volume(make_abdomen()[0] + 1024), volume), "not in Hounsfield units"),
        (
            lambda volume, label: save_volume(make_volume(make_abdomen()[0][1:]), volume.parent / "old" / volume.name),
            "differ in size",
        ),
        (
            lambda volume, label: save_volume(make_volume(make_abdomen(3)[1]), label.parent / "mine" / label.name),
            "differ in content",
        ),
    ],
)
def test_convert_lits_rejects_invalid_downloads(source, nnunet_directories, capsys, corrupt_case, expected_error):
    write_case(source, 0)
    corrupt_case(*write_case(source, 1))
    assert expected_error in get_conversion_error(nnunet_directories, capsys, "lits", source)


def test_convert_lits_reports_tar_archive_and_invalid_options(source, nnunet_directories, capsys):
    source.mkdir()
    (source / "Task03_Liver.tar").touch()
    assert "Task03_Liver.tar first" in get_conversion_error(nnunet_directories, capsys, "lits", source)
    write_case(source, 0)
    assert "does not exist" in get_conversion_error(nnunet_directories, capsys, "lits", source / "typo")
    assert "-np" in get_conversion_error(nnunet_directories, capsys, "lits", source, "-np", 0)
    assert "1 to 999" in get_conversion_error(nnunet_directories, capsys, "lits", source, "-d", 1000)


def test_convert_lits_restores_real_case_44_to_ircadb_patient_17(source, nnunet_directories, real_data):
    ircadb = convert_dataset(nnunet_directories, "ircadb", real_data / "ircadb")
    originals = [read_case(ircadb, "ircadb_17", channel) for channel in (0, None)]
    assert np.bincount(to_array(originals[1]).ravel())[1:].tolist() == [1_920_507, 185_990]
    for original, name in zip(originals, LAYOUTS["official"], strict=True):
        save_with_identity(to_array(original)[:, ::-1], source / name.format(44))
    lits = convert_dataset(nnunet_directories, "lits", source)
    for original, channel in zip(originals, (0, None), strict=True):
        actual = sitk.DICOMOrient(read_case(lits, "liver_44", channel), "LPS")
        assert np.array_equal(to_array(actual), to_array(original))
        assert actual.GetSpacing() == pytest.approx(original.GetSpacing())
        assert actual.GetOrigin() == pytest.approx(original.GetOrigin(), abs=1e-3)
