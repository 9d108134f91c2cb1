"""Selection of a test set that is held out from the folds."""

import hashlib
from collections.abc import Sequence

from nnunet_ext.dataset_conversion.directory.cohort import CohortCase
from nnunet_ext.utils.errors import UserError, format_truncated_list


def mark_test_cases(cases: Sequence[CohortCase]) -> None:
    """Mark the cases whose paths denote a test set, unless that leaves none to train on."""
    test_cases = {case for case in cases if any(file.parsed_path.is_test for file in case.images)}
    if any(case.masks and case not in test_cases for case in cases):
        training_names = {case.name.casefold() for case in cases if case not in test_cases}
        for case in test_cases:
            case.is_test = True
            if case.name.casefold() in training_names:  # as with imagesTr/1 and imagesTs/1
                case.name = f"test_{case.name}"


def sample_test_cases(cases: Sequence[CohortCase], fraction: float) -> None:
    """Mark the cases of ``fraction`` of the patients. The sample depends only on the case names."""
    if paths := [case.scans[0].relative_path for case in cases if case.is_test]:
        raise UserError(f"The cohort has a test set already: {format_truncated_list(paths)}. Omit --test-share.")
    sort_keys: dict[str, bytes] = {}
    for case in sorted(cases, key=lambda case: case.name):
        sort_keys.setdefault(case.patient, hashlib.sha256(case.name.encode()).digest())
    test_count = max(1, round(fraction * len(sort_keys)))
    if test_count >= len(sort_keys):
        raise UserError(
            f"A test set of {test_count} of {len(sort_keys)} patients leaves none to train on. Reduce test_share "
            f"(--test-share), which is {fraction:g}."
        )
    test_patients = set(sorted(sort_keys, key=sort_keys.__getitem__)[:test_count])
    for case in cases:
        case.is_test = case.patient in test_patients


def validate_disjoint_patients(cases: Sequence[CohortCase]) -> None:
    """Raise a UserError if a patient has both training and test cases."""
    training_paths = {case.patient: case.scans[0].relative_path for case in cases if not case.is_test}
    if leaked := [case for case in cases if case.is_test and case.patient in training_paths]:
        pairs = (f"{case.scans[0].relative_path} with {training_paths[case.patient]}" for case in leaked)
        raise UserError(
            f"The test set shares patients with the training cases: {format_truncated_list(pairs)}. Move each patient "
            "to one subset, correct the patients (--groups CSV), or train on all cases (--test-share 0)."
        )
