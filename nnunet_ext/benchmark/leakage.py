"""Finds the scored cases that a fold, or a set of pretrained weights, was trained on."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.dataset_conversion.lits import IRCADB
from nnunet_ext.formats.digests import compute_legacy_digest
from nnunet_ext.formats.fold_record import ALL_FOLD, FOLD_RECORD_FILE, FoldRecord, read_fold_record
from nnunet_ext.utils.errors import UserError, format_truncated_list

# For datasets that another program converted, such as the Decathlon's copy of LiTS.
_KNOWN_SCANS = {name: f"ircadb_{case - 27}" for case in IRCADB for name in (f"liver_{case}", f"ircadb_{case - 27}")}


class CaseAssignment(NamedTuple):
    """``cases`` is keyed by the folds that may predict them. ``excluded_cases`` says why a fold may not."""

    cases: dict[tuple[str, ...], list[str]]
    excluded_cases: dict[str, str]


def assign_cases(training: BenchmarkDataset, test: BenchmarkDataset, folds: Sequence[str]) -> CaseAssignment:
    """Assign each test case to the folds that were trained neither on it nor on another scan of its patient."""
    training_cases = {fold: set(training.get_cases(fold, "train")) for fold in folds}
    duplicates, patients = _find_duplicate_cases(training, test), test.patients
    by_patient: dict[object, set[str]] = defaultdict(set)
    for case, matches in duplicates.items():
        by_patient[patients.get(case) or (case,)] |= matches
    for case in training.masks if test.directory == training.directory else ():  # Only then are the keys comparable.
        if case in training.patients:
            by_patient[training.patients[case]].add(case)
    cases, excluded_cases = defaultdict(list), {}
    for case in test.images:
        related = by_patient[patients.get(case) or (case,)]
        if unbiased := tuple(fold for fold in folds if training_cases[fold].isdisjoint(related)):
            cases[unbiased].append(case)
        if biased := [fold for fold in folds if fold not in unbiased]:
            relation = "is" if related == duplicates[case] else "shares its patient with"
            outcome = f"Only fold {', '.join(unbiased)} predicts it" if unbiased else "It is not scored"
            excluded_cases[case] = (
                f"it {relation} {', '.join(sorted(related))} of {training.name}, "
                f"on which fold {', '.join(biased)} trained. {outcome}."
            )
    return CaseAssignment(dict(cases), excluded_cases)


def validate_pretrained_weights(weights: Path, dataset: BenchmarkDataset, cases: Sequence[str]) -> None:
    """Reject ``weights`` if their record or their location shows that they were trained on a patient of ``cases``."""
    trained: set[str] = set()
    directory, fold = weights.parent, weights.parent.name.removeprefix("fold_")
    record = read_fold_record(directory) or FoldRecord.read(weights.with_suffix(f".{FOLD_RECORD_FILE}"))
    if directory.parent.parent == dataset.results_directory and dataset.name == dataset.directory.name:
        if record:
            trained = set(record.sources.get("training cases", ()))
        elif fold in (ALL_FOLD, *map(str, range(len(dataset.splits)))):
            trained = set(dataset.get_cases(fold, "train"))
    if record and (digests := record.get_training_voxel_digests()):
        trained |= {case for case, digest in dataset.voxel_digests.items() if digest in digests}
        if record.format == 1:
            trained |= {case for case, paths in dataset.images.items() if compute_legacy_digest(paths[0]) in digests}
    patients = {dataset.patients.get(case) for case in trained} - {None}
    if leaked := [case for case in cases if case in trained or dataset.patients.get(case) in patients]:
        raise UserError(
            f"pretrained_weights {weights} was trained on {format_truncated_list(leaked)} of {dataset.name}, which "
            "would be scored. Start from weights of other patients, or choose other folds (-f)."
        )


def _find_duplicate_cases(training: BenchmarkDataset, test: BenchmarkDataset) -> dict[str, set[str]]:
    """Map each test case to the cases of ``training`` that have the same voxels or a known common origin."""
    by_identity = defaultdict(set)
    for case, identity in (*training.voxel_digests.items(), *_get_origins(training).items()):
        if case in training.masks:
            by_identity[identity].add(case)
    origins = {} if test.directory == training.directory else _get_origins(test)
    return {case: by_identity[test.voxel_digests[case]] | by_identity[origins.get(case, "")] for case in test.images}


def _get_origins(dataset: BenchmarkDataset) -> dict[str, str]:
    if dataset.dataset_json.is_converted and dataset.dataset_json.patients:
        return dataset.dataset_json.same_as
    return {case: _KNOWN_SCANS[case] for case in dataset.masks if case in _KNOWN_SCANS}
