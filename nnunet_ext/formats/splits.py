"""nnU-Net's ``splits_final.json``: reading and validating folds, and assigning new ones by patient."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from nnunet_ext.formats.case_list import SPLITS_FILE, CaseList, compute_splits_digest, read_case_list
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.patient_groups import validate_groups_file
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import read_json

FOLD_COUNT = 5
UNUSED_KEY = "unused"  # in a fold: cases that are omitted on purpose. nnU-Net ignores this key.
_SUBSETS = ("train", "val")
_HINT = "Correct it, or delete it: nnunet-ext then assigns new folds that keep each known patient together."

Split = Mapping[str, Sequence[str]]
"""The cases of ``"train"`` and of ``"val"``."""
Splits = list[dict[str, list[str]]]

logger = logging.getLogger(__name__)


def read_splits(file: Path) -> Splits:
    json_data = read_json(file)
    try:
        splits = [fold | {subset: list(map(str, fold[subset])) for subset in _SUBSETS} for fold in json_data]
    except (TypeError, KeyError):
        splits = []
    if not get_split_cases(splits):
        raise UserError(f'{file} must be a list of folds, each with the cases of "train" and "val".')
    return splits


def find_splits_file(raw_directory: Path | None, preprocessed_directory: Path) -> Path | None:
    """Return the file of the splits in use, or else the raw dataset's."""
    files = (directory / SPLITS_FILE for directory in (preprocessed_directory, raw_directory) if directory)
    return next(filter(Path.exists, files), None)


def load_splits(raw_directory: Path | None, preprocessed_directory: Path, cases: Collection[str]) -> Splits:
    """Return the validated splits of ``find_splits_file``, or else new ones, which are not saved."""
    for directory in filter(None, (raw_directory, preprocessed_directory)):
        validate_groups_file(directory, cases)
    case_list = read_case_list(raw_directory, preprocessed_directory)
    if not (file := find_splits_file(raw_directory, preprocessed_directory)):
        return create_splits(cases, case_list.patients)
    validate_splits(splits := read_splits(file), cases, case_list.patients, file, case_list.published_splits)
    return splits


def get_split_cases(splits: Splits) -> set[str]:
    return {normalize_case_name(case) for fold in splits for subset in _SUBSETS for case in fold[subset]}


def validate_splits(
    splits: Splits, cases: Iterable[str], patients: Mapping[str, str], file: Path, published_digest: str | None = None
) -> None:
    """Reject splits that name other cases than ``cases``, or that fail ``validate_no_leakage``."""
    if unknown := sorted(get_split_cases(splits).difference(map(normalize_case_name, cases))):
        raise UserError(f"{file} names cases that do not exist, such as {format_truncated_list(unknown)}. {_HINT}")
    validate_no_leakage(splits, patients, file, published_digest)


def validate_no_leakage(
    splits: Splits, patients: Mapping[str, str], file: Path, published_digest: str | None = None
) -> None:
    """Reject a fold with a case or a patient on both sides, unless the dataset has only one patient.

    Published folds may divide a patient. ``published_digest`` identifies them, by default as ``file``'s directory does.
    """
    if len({patients.get(case) or (case,) for case in get_split_cases(splits)}) == 1:
        return
    is_published = compute_splits_digest(splits) == (published_digest or read_case_list(file.parent).published_splits)
    for index, fold in enumerate(splits):
        if leaked := find_leaked_cases(fold, {}):
            raise UserError(
                f"Fold {index} of {file} both trains and validates on {format_truncated_list(leaked)}. {_HINT}"
            )
        if not is_published and (leaked := find_leaked_cases(fold, patients)):
            raise UserError(
                f"Fold {index} of {file} validates on {format_truncated_list(leaked)} after training on the same "
                f"patients. {_HINT}"
            )


def find_leaked_cases(fold: Split, patients: Mapping[str, str]) -> list[str]:
    """Return the validation cases whose patient has a training case. A case without a patient is its own."""
    trained = {patients.get(case) or (case,) for case in map(normalize_case_name, fold["train"])}
    return [case for case in map(normalize_case_name, fold["val"]) if (patients.get(case) or (case,)) in trained]


def find_added_cases(splits: Splits, cases: Iterable[str], case_list: CaseList) -> list[str]:
    """Return those of ``cases`` that are in no fold because they were added after the folds were assigned.

    Splits that a user wrote may omit cases on purpose, so this finds only cases that a program would have assigned.
    """
    unused = {normalize_case_name(str(case)) for fold in splits for case in fold.get(UNUSED_KEY, ())}
    omitted = sorted(set(map(normalize_case_name, cases)) - get_split_cases(splits) - unused)
    if not omitted or are_splits_generated(splits, case_list.patients):
        return omitted
    return [case for case in omitted if case not in case_list.converted_cases] if case_list.converted_cases else []


def are_splits_generated(splits: Splits, patients: Mapping[str, str]) -> bool:
    """Return whether ``create_splits`` gives exactly these splits for their cases, so that no user wrote them."""
    cases = {case for fold in splits for subset in _SUBSETS for case in fold[subset]}
    return are_splits_equal(splits, create_splits(cases, patients))


def are_splits_equal(first: Splits, second: Splits) -> bool:
    return compute_splits_digest(first) == compute_splits_digest(second)


def create_splits(cases: Collection[str], patients: Mapping[str, str]) -> Splits:
    """Return nnU-Net's random folds, or folds by patient if a patient has several cases or the cases are too few."""
    keys = {case: f"+{key}" if (key := patients.get(normalize_case_name(case))) else f"-{case}" for case in cases}
    if len(set(keys.values())) < max(len(keys), FOLD_COUNT):
        return build_splits(assign_folds(keys, dict.fromkeys(keys, 0)))
    names = sorted(cases)  # The rest equals nnU-Net's generate_crossval_split, which needs scikit-learn.
    fold_indices = np.array_split(np.random.RandomState(12345).permutation(len(names)), FOLD_COUNT)
    return build_splits({names[index]: fold for fold, indices in enumerate(fold_indices) for index in indices})


def assign_folds(patients: Mapping[str, str], strata: Mapping[str, float]) -> dict[str, int]:
    """Assign each case a fold, so that a patient's cases share one and all folds get a similar spread of ``strata``.

    Both arguments are keyed by case. Patients are ranked by their mean stratum, and each in turn joins the fold with
    the fewest cases; a tie goes to the fold with the lowest sum of strata. The result is deterministic.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for case in sorted(patients):
        groups[patients[case]].append(case)
    ranked = sorted(groups.values(), key=lambda cases: (-sum(strata[case] for case in cases) / len(cases), -len(cases)))
    loads = [(0, 0.0)] * FOLD_COUNT
    folds = {}
    for cases in ranked:
        fold = loads.index(min(loads))
        loads[fold] = (loads[fold][0] + len(cases), loads[fold][1] + sum(strata[case] for case in cases))
        folds.update(dict.fromkeys(cases, fold))
    return folds


def build_splits(folds: Mapping[str, int]) -> Splits:
    """Return one split for each fold index that ``folds`` assigns to a case, in order and without gaps."""
    cases, indices = sorted(folds), sorted(set(folds.values()))
    if len(indices) == 1:
        logger.warning("With one patient, fold 0 validates on its training data: its score is meaningless.")
        return [{"train": cases, "val": cases}]
    if len(indices) < FOLD_COUNT:
        logger.warning("There are only enough patients for folds 0-%d.", len(indices) - 1)
    return [
        {"train": [case for case in cases if folds[case] != n], "val": [case for case in cases if folds[case] == n]}
        for n in indices
    ]
