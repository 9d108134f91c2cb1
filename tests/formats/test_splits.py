from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.formats.case_list import CaseList, read_case_list, write_case_list
from nnunet_ext.formats.splits import (
    assign_folds,
    build_splits,
    create_splits,
    find_added_cases,
    load_splits,
    validate_no_leakage,
)
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import write_json


@given(st.lists(st.tuples(st.integers(0, 12), st.floats(0, 1)), min_size=1, max_size=40))
def test_assign_folds_validates_each_case_once_without_leakage(rows):
    patients = {f"case{n}": str(patient) for n, (patient, _) in enumerate(rows)}
    strata = {f"case{n}": stratum for n, (_, stratum) in enumerate(rows)}
    result = build_splits(assign_folds(patients, strata))

    assert len(result) == min(5, len(set(patients.values())))
    assert sorted(case for split in result for case in split["val"]) == sorted(patients)
    for split in result:
        assert split["train"]
        assert {*split["train"], *split["val"]} == set(patients)
        assert len(result) == 1 or not {patients[c] for c in split["train"]} & {patients[c] for c in split["val"]}
    assert result == build_splits(assign_folds(dict(reversed(patients.items())), strata))


def test_assign_folds_balances_strata():
    strata = {f"case{n}": (n * 7 % 20) ** 2 for n in range(20)}
    for split in build_splits(assign_folds({case: case for case in strata}, strata)):
        assert sorted(strata[case] ** 0.5 // 5 for case in split["val"]) == [0, 1, 2, 3]


@pytest.mark.parametrize("case_count", [5, 6, 23])
def test_create_splits_matches_upstream_unless_patients_leak(case_count):
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    cases = sorted(f"case{n}" for n in range(case_count))
    random = generate_crossval_split(cases, seed=12345, n_splits=5)
    assert create_splits(cases, {case: case for case in cases}) == random
    patients = {case: str(n % 3) for n, case in enumerate(cases)}
    with pytest.raises(UserError, match="after training on the same patients"):
        validate_no_leakage(random, patients, Path("absent/splits.json"))
    assert [len({patients[case] for case in fold["val"]}) for fold in create_splits(cases, patients)] == [1, 1, 1]


def test_validate_no_leakage_exempts_single_patient():
    folds = [{"train": ["a", "b"], "val": ["a", "b"]}]
    validate_no_leakage(folds, {"a": "one", "b": "one"}, Path("absent/splits.json"))
    with pytest.raises(UserError, match="both trains and validates on a, b"):
        validate_no_leakage(folds, {}, Path("absent/splits.json"))


@pytest.mark.parametrize(("case_count", "fold_count"), [(1, 1), (2, 2), (4, 4), (5, 5)])
def test_create_splits_accepts_fewer_cases_than_folds(case_count, fold_count):
    cases = [f"case{index}" for index in range(case_count)]
    splits = create_splits(cases, {})
    assert (len(splits), sorted(case for fold in splits for case in fold["val"])) == (fold_count, cases)
    assert all(fold["train"] for fold in splits)


def test_load_splits_accepts_divided_patient_only_in_published_folds(tmp_path):
    published = [{"train": ["a", "c"], "val": ["b"]}, {"train": ["b", "c"], "val": ["a"]}]
    write_case_list(tmp_path, {"a": "1", "b": "1", "c": "2"}, {}, published)
    write_json(tmp_path / "splits_final.json", published)
    assert load_splits(tmp_path, tmp_path / "preprocessed", "abc") == published
    write_json(tmp_path / "preprocessed" / "splits_final.json", published[:1])
    with pytest.raises(UserError, match="validates on b after training on the same patients"):
        load_splits(tmp_path, tmp_path / "preprocessed", "abc")


def test_read_case_list_merges_groups_csv_without_its_keys(tmp_path):
    write_case_list(tmp_path, {"a": "1", "b": "1", "c": "2", "d": "3"}, {})
    (tmp_path / "groups.csv").write_text("case,patient\nb,Doe\nc_0000.nii.gz,\uff24OE.\nd,Roe\n")
    patients = read_case_list(tmp_path).patients
    assert patients["a"] == patients["b"] == patients["c"] != patients["d"]
    assert all(key.isdecimal() for key in patients.values())


def test_find_added_cases_ignores_cases_that_a_user_omitted():
    generated, handwritten = create_splits("abcde", {}), [{"train": ["a", "b"], "val": ["c"]}]
    assert find_added_cases(generated, "abcdef", CaseList()) == ["f"]
    assert find_added_cases([generated[0] | {"unused": ["f"]}, *generated[1:]], "abcdef", CaseList()) == []
    assert find_added_cases(handwritten, "abcdef", CaseList()) == []
    assert find_added_cases(handwritten, "abcdef", CaseList(converted_cases=[*"abcde"])) == ["f"]
