"""``convert folder``: grouping by patient, and the held-out test set."""

import json
import re

import pytest

from nnunet_ext import convert_folder
from tests.dataset_conversion.cohorts import CONTOURS, MASK, touch_files
from tests.dataset_conversion.downloads import read_cases_json, read_dataset_json, read_validation_folds
from tests.imaging.builders import SECRET, make_ct_slices, make_hounsfield_array, make_rtstruct, save_dicom, save_image

LABELS = ("--labels", "liver", "tumor=2,GTV*")
NAMES = ("jones", "smith", "lee")


def touch_cases(source, names):
    touch_files(source, [f"{name}{extension}.nii" for name in names for extension in ("", "_seg")])


def add_case(source, scan, mask=None):
    save_image(make_hounsfield_array(), source / f"{scan}.nii")
    if mask:
        save_image(MASK, source / f"{mask}.nii")


def add_dicom(directory, patient, **attributes):
    slices = make_ct_slices(make_hounsfield_array()[:3], PatientID=patient and f"{SECRET}{patient}", **attributes)
    for dataset in slices if not patient else ():
        dataset.PatientName = ""
    save_dicom([*slices, make_rtstruct(slices, CONTOURS)], directory)


def parse_grouping(source, output):
    """Return the scans of each patient, from the output of a dry run."""
    patients = {}
    for patient, scan in re.findall(r"\((patient_\d+).*\n  scan  (\S+)", output):
        patients.setdefault(patient, []).append(scan.removeprefix(f"{source}/").removesuffix(".nii"))
    return sorted(map(sorted, patients.values()))


def list_cases(directory):
    return sorted(path.name.removesuffix(".nii.gz").removesuffix("_0000") for path in directory.glob("*"))


def list_fold_cases(dataset):
    return sorted({case for fold in json.loads((dataset / "splits_final.json").read_text()) for case in fold["train"]})


@pytest.mark.parametrize(
    "patients",
    [
        [["p1_a", "p1_b"], ["p10_a"]],
        [["visit1/p1", "visit2/p1"], ["visit1/p2"]],
        [["pre_001", "post_001"], ["pre_002"]],
        [["ann/2020-01-31", "ann/20210101"], ["bob/20210101"]],
        [["sub-01/ses-1", "sub-01/ses-2"], ["sub-02/ses-1"]],
        [["p1/pre", "p1/post"]],
        [[f"train/{name}/arterial", f"train/{name}/venous"] for name in NAMES],
        [[f"{name}_left", f"{name}_right"] for name in NAMES],
        [[f"{name}/t1"] for name in NAMES],
        [[f"BraTS2021_0000{number}"] for number in range(4)],
        [[f"LUNG1-00{number}"] for number in range(4)],
        [[f"{'HGG' if number % 2 else 'LGG'}/Brats17_{number}"] for number in range(6)],
        [[f"1.3.6.1.4.{number}"] for number in (77, 78, 79)],
        [[f"LIDC-IDRI-000{number}_R_{nodule}" for nodule in (1, 2)] for number in range(3)],
        [["train/p1"], ["train/p2"], ["val/p3"]],
        [[f"p{number}/{phase}" for phase in ("arterial", "late", "venous")] for number in range(3)],
        [["20190101"], ["20190102"]],
        [["3fa9c2e1"], ["3bb1e0d7"], ["a3f09c11"]],
    ],
    ids=lambda patients: patients[0][0],
)
def test_convert_directory_infers_patients_from_unambiguous_paths(source, convert, patients):
    touch_cases(source, [name for names in patients for name in names])
    assert parse_grouping(source, convert(*LABELS, "--dry-run")) == sorted(map(sorted, patients))


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ([f"{phase}/p{number}" for phase in ("arterial", "venous") for number in (1, 2, 3)], {6, 3}),
        ([f"{phase}/{name}" for phase in ("arterial", "venous") for name in NAMES], {2, 3}),
        ([f"phase{phase}/p{number}" for phase in (1, 2) for number in (1, 2, 3)], {2, 3}),
        (["p1a", "p1b", "p2a", "p3a"], {4, 3}),
        (["p1", "P001_late", "p2"], {3, 2}),
        ([f"{name}_scan{number}" for name in NAMES for number in (1, 2)], {6, 3}),
        (["jones_17", "jones_18", "smith_19"], {3, 2}),
        (["17_jones", "18_jones", "19_smith", "20_lee"], {4, 3}),
        (["jones", "jones_2", "smith"], {3, 2}),
        (["LUNG1-001", "LUNG1-002", "LUNG2-003"], {2, 3}),
        (["site1/p1", "site2/p1", "site2/p2"], {3, 2}),
        (["train/1", "train/2", "test/1"], {3, 2}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_convert_directory_reports_interpretations_of_ambiguous_paths(source, convert, names, counts):
    touch_cases(source, names)
    output = convert(*LABELS, fails=True)
    assert counts <= set(map(int, re.findall(r"(?:either|or) (\d+) patients, such as \[", output)))
    assert "--groups" in output
    assert len(parse_grouping(source, convert(*LABELS, "--dry-run", "--patient", ".*"))) == len(names)


@pytest.mark.parametrize(
    "rows",
    [
        ["arterial_p1,A", "venous_p1,a", "arterial_p2,B", "venous_p2,B", "gone,C"],
        ["arterial/p1.nii,A", "venous\\p1.nii,A", "./arterial/p2.nii,B", "Venous/P2,B"],
        ["p1,A", "p2.nii,B"],
    ],
)
def test_convert_directory_groups_patients_by_table(source, convert, tmp_path, rows):
    for name in (f"{phase}/p{number}" for phase in ("arterial", "venous") for number in (1, 2)):
        add_case(source, name, f"{name}_seg")
    table = tmp_path / "groups.csv"
    table.write_text("\n".join(["case,patient", *rows[1:]]))
    assert "names no patient for arterial/p1.nii" in convert(*LABELS, "--groups", table, fails=True)
    table.write_text("\n".join(["case,patient", *rows, rows[0] + "2"]))
    assert "a second patient" in convert(*LABELS, "--groups", table, fails=True)
    table.write_text("\n".join(["case,patient", *(row.replace(",", f",{SECRET}") for row in rows)]))
    dataset = convert(*LABELS, "--groups", table)
    folds = sorted(fold["val"] for fold in json.loads((dataset / "splits_final.json").read_text()))
    assert folds == [["arterial_p1", "venous_p1"], ["arterial_p2", "venous_p2"]]
    assert not any(SECRET.lower().encode() in path.read_bytes().lower() for path in dataset.glob("*.*"))


@pytest.mark.parametrize(
    ("ids", "count"),
    [
        ({"1": "a", "2": "a", "3": "b"}, 2),
        ({"p1/pre": "a", "p1/post": "a"}, 1),
        ({"p1/pre": "a", "p1/post": "", "p2/pre": ""}, 2),
        ({"p1": "anonymous", "p2": "anonymous"}, None),
        ({"p1/pre": "a", "p1/post": "b", "p2/pre": "c"}, None),
    ],
)
def test_convert_directory_uses_dicom_ids_unless_paths_contradict_them(source, convert, ids, count):
    for directory, patient in ids.items():
        add_dicom(source / directory, patient)
    output = convert(*LABELS, "--dry-run", fails=count is None)
    assert (f"cases of {count} patients" if count else "is ambiguous") in output


def test_convert_directory_groups_by_study_without_patient_id(source, convert):
    for number, study in enumerate(("1.2", "1.2", "1.3")):
        add_dicom(source / f"SE{number}", "", StudyInstanceUID=study)
    assert parse_grouping(source, convert(*LABELS, "--dry-run")) == [["SE0", "SE1"], ["SE2"]]


@pytest.mark.parametrize(
    ("training", "test", "prefixes"),
    [
        (("imagesTr/p{}_0000", "labelsTr/p{}"), ("imagesTs/p{}_0000", "labelsTs/p{}"), ("", "")),
        (("imagesTr/p{}", "labelsTr/p{}"), ("imagesTs/p{}", None), ("", "")),
        (("train/p{}/ct", "train/p{}/seg"), ("test/p{}/ct", "test/p{}/seg"), ("train_", "test_")),
        (("images/p{}", "masks/p{}"), ("images/Held-out/p{}", "masks/Held-out/p{}"), ("", "Held_out_")),
    ],
)
def test_convert_directory_excludes_test_set_from_folds(source, convert, training, test, prefixes):
    for number in range(7):
        add_case(source, *(name and name.format(number) for name in (training if number < 5 else test)))
    assert "with 2 cases of 2 patients held out" in convert(*LABELS, "--dry-run")
    dataset = convert(*LABELS)
    names = [f"{prefixes[number >= 5]}p{number}" for number in range(7)]
    assert list_cases(dataset / "imagesTr") == list_cases(dataset / "labelsTr") == list_fold_cases(dataset) == names[:5]
    assert list_cases(dataset / "imagesTs") == names[5:]
    assert list_cases(dataset / "labelsTs") == (names[5:] if test[1] else [])
    assert read_dataset_json(dataset)["numTraining"] == 5
    patients = read_cases_json(dataset)["patients"]
    assert (set(patients), len(set(patients.values()))) == (set(names), 7)


def test_convert_directory_supports_separately_numbered_test_set(source, convert):
    for subset, number in (("Tr", 1), ("Tr", 2), ("Ts", 1)):
        add_case(source, f"images{subset}/p{number}", f"labels{subset}/p{number}")
    assert "is ambiguous" in convert(*LABELS, fails=True)
    assert "shares patients" in convert(*LABELS, "--patient", r"p\d", fails=True)
    assert "has a test set already" in convert(*LABELS, "--patient", ".*", "--test-share", 0.3, fails=True)
    dataset = convert(*LABELS, "--patient", ".*")
    assert (list_fold_cases(dataset), list_cases(dataset / "labelsTs")) == (["p1", "p2"], ["test_p1"])


def test_convert_directory_rejects_dicom_patient_in_both_subsets(source, convert):
    for directory, patient in {"train/1": "a", "train/2": "b", "test/3": "a"}.items():
        add_dicom(source / directory, patient)
    assert "test/3 with train/1" in convert(*LABELS, fails=True)
    assert len(list_cases(convert(*LABELS, "--test-share", 0) / "labelsTr")) == 3


def test_convert_directory_trains_on_cohort_with_only_test_paths(source, convert):
    for number in (1, 2):
        add_case(source, f"imagesTs/p{number}", f"labelsTs/p{number}")
    assert list_cases(convert(*LABELS) / "labelsTr") == ["p1", "p2"]


def test_convert_directory_samples_test_set_by_patient(source, convert):
    for name in (f"p{number}_{visit}" for number in range(10) for visit in ("pre", "post")):
        add_case(source, name, f"{name}_seg")
    dry_run_cases = re.findall(r"(\w+) \(patient_\d+, test set\)", convert(*LABELS, "--test-share", 0.3, "--dry-run"))
    dataset = convert(*LABELS, "--test-share", 0.3)
    tested, trained = list_cases(dataset / "labelsTs"), list_fold_cases(dataset)
    assert (tested, len(tested), len(trained)) == (sorted(dry_run_cases), 6, 14)
    assert not {case[:2] for case in tested} & {case[:2] for case in trained}


def write_groups(path, cases):
    path.write_text("case,patient\n" + "".join(f"{case},MRN{case}\n" for case in cases))
    return path


@pytest.mark.parametrize("layout", ["{p}/{v}/t2", "{v}/{p}/t2", "9/{p}/{v}/t2", "00{p}/{v}/t2", "{p}/{v}"])
def test_convert_directory_matches_table_rows_to_patient_directories(source, convert, tmp_path, layout):
    patients = [[layout.format(p=patient, v=visit) for visit in (1, 2)] for patient in range(1, 5)]
    touch_cases(source, [name for names in patients for name in names])
    output = convert(*LABELS, "--dry-run", "--groups", write_groups(tmp_path / "g.csv", range(1, 5)))
    assert parse_grouping(source, output) == patients


@pytest.mark.parametrize(
    ("patient_count", "row_count", "expected_error"),
    [(2, 2, "at several depths"), (3, 5, "at several depths"), (4, 3, "names no patient for 4/1/t2.nii, 4/2/t2.nii")],
)
def test_convert_directory_rejects_table_that_could_name_visits(
    source, convert, tmp_path, patient_count, row_count, expected_error
):
    touch_cases(source, [f"{patient + 1}/{visit}/t2" for patient in range(patient_count) for visit in (1, 2)])
    table = write_groups(tmp_path / "g.csv", range(1, row_count + 1))
    assert expected_error in convert(*LABELS, "--groups", table, fails=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("case,patient\np1,a\np2,b\np3,a", [["p1", "p3"], ["p2"]]),
        ("case,patient\np2.nii,a\np3.nii,a", [["p1"], ["p2", "p3"]]),
        ("subject,arm\np1,a\np2,a", [["p1"], ["p2"], ["p3"]]),
    ],
)
def test_convert_directory_uses_groups_csv_in_source(source, convert, text, expected):
    touch_cases(source, ["p1", "p2", "p3"])
    (source / "groups.csv").write_text(text)
    assert parse_grouping(source, convert(*LABELS, "--dry-run")) == expected


def test_convert_directory_keeps_case_names_out_of_dataset_json_and_patients_on_reconversion(source, convert):
    for name in ("jones_1", "lee_2", "smith_3"):
        add_case(source, name, f"{name}_seg")
    dataset = convert(*LABELS, "--patient", "s|lee")
    assert not re.search("|".join(NAMES), (dataset / "dataset.json").read_text())
    copy = convert_folder(dataset, ["liver", "tumor"], number=8)
    assert sorted(read_validation_folds(copy)) == [["jones_1", "smith_3"], ["lee_2"]]
