"""Inference of the patients in a user's cohort, from DICOM patient IDs and from paths.

No list of keywords can decide whether ``a/1`` and ``b/1`` are two phases of one patient or the first patients of two
hospitals. So the paths are interpreted in every way that is plausible for the cohort, and all must give one grouping.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnunet_ext.dataset_conversion.directory.file_discovery import SourceFile
from nnunet_ext.dataset_conversion.directory.path_parser import TEST_SET_PATTERN, ParsedPath, join_tokens
from nnunet_ext.formats.splits import FOLD_COUNT
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.grouping import Grouping, group_by_keys

_TIME_POINT = re.compile(
    r"\b((visit|ses|session|tp|time|timepoint|day|week|month) ?\d+|(19|20)\d\d ?[01]\d ?[0-3]\d"
    r"|pre|post|before|after|baseline|follow ?up)\b"
)
_SUBSET = re.compile(rf"\b((fold|site|batch) ?\d+|train(ing)?(set|data)?|val(id|idation)?|{TEST_SET_PATTERN})\b")
_MAX_DIRECTORIES_PER_ID = 10


def infer_patient_ids(scans: Sequence[SourceFile]) -> Grouping:
    """Group by DICOM patient ID, and otherwise by path. If that is ambiguous, a UserError lists the interpretations."""
    path_groupings = list(dict.fromkeys(_iter_path_groupings([scan.parsed_path for scan in scans])))
    ids = [(scan.series.patient or None) if scan.series else None for scan in scans]
    studies = [(scan.series.study or None) if scan.series else None for scan in scans]
    groupings = [_merge_with_ids(grouping, ids, studies) for grouping in path_groupings]
    if all(ids) and _has_unreliable_ids(groupings[0], path_groupings, studies):
        groupings.append(group_by_keys(path_groupings[0], studies))
    if len(groupings := list(dict.fromkeys(groupings))) > 1:
        raise UserError(
            f"{describe_ambiguity(groupings, scans)}\nResolve it with a table of the columns case and patient "
            "(--groups CSV), or with a pattern that matches the patient in each path (--patient 'p\\d+'; "
            "--patient '.*' if every scan is of another patient)."
        )
    return groupings[0]


def describe_ambiguity(groupings: Sequence[Grouping], scans: Sequence[SourceFile]) -> str:
    """Return a line for each grouping, with examples of patients on which the groupings differ."""
    paths_by_patient = [defaultdict[int, list[str]](list) for _ in groupings]
    for grouping, groups in zip(groupings, paths_by_patient, strict=True):
        for patient, scan in zip(grouping, scans, strict=True):
            groups[patient].append(scan.relative_path)
    common = set.intersection(*({tuple(group) for group in groups.values()} for groups in paths_by_patient))
    lines = ["The grouping of scans by patient is ambiguous, and a wrong one would leak patients into validation:"]
    for index, groups in enumerate(paths_by_patient):
        examples = [f"[{format_truncated_list(group, 3)}]" for group in groups.values() if tuple(group) not in common]
        lines.append(f"  {'or' if index else 'either'} {len(groups)} patients, such as {' '.join(examples[:3])}")
    return "\n".join(lines)


class _SplitPath(NamedTuple):
    """The tokens of a path, split at its ``key``: the first token with a digit, or else the first token."""

    prefix: tuple[str, ...]
    key: str
    suffix: tuple[str, ...]

    @classmethod
    def from_tokens(cls, tokens: Sequence[str]) -> "_SplitPath":
        index = next((index for index, token in enumerate(tokens) if _has_digit(token)), 0)
        return cls(tuple(tokens[:index]), tokens[index] if tokens else "", tuple(tokens[index + 1 :]))

    @property
    def tokens(self) -> tuple[str, ...]:
        return (*self.prefix, self.key, *self.suffix)

    @property
    def number(self) -> str:
        """The number in ``key``, such as 1 for ``p1``, ``P001`` and ``p1b``. A key such as a hash is unchanged."""
        match = re.fullmatch(r"\D*0*(\d+)(\D+\d?)?", self.key)
        return match[1] if match else self.key

    @property
    def subkey(self) -> tuple[str, ...]:
        """The tokens after ``key``, up to and including the next one with a digit."""
        remainder = _SplitPath.from_tokens(self.suffix)
        return (*remainder.prefix, remainder.key) if _has_digit(remainder.key) else self.suffix


def _iter_path_groupings(parsed_paths: Sequence[ParsedPath]) -> Iterator[Grouping]:
    """Yield the default interpretation of the paths, and then every other plausible one."""
    subsets, paths = [], []
    for parsed_path in parsed_paths:
        text = " ".join(_TIME_POINT.sub("", join_tokens(part)) for part in parsed_path.parts)
        subsets.append((parsed_path.is_test, *_SUBSET.findall(text)))
        paths.append(_SplitPath.from_tokens(_SUBSET.sub("", text).split() or parsed_path.key.split()))
    paths = _remove_common_tokens(paths)

    default = group_by_keys([(subset, path.prefix, path.key) for subset, path in zip(subsets, paths, strict=True)])
    yield default
    yield group_by_keys([path.number for path in paths])  # arterial/p1 and venous/p1; p1a and p1b
    if _is_plausible_grouping(
        by_first_token := group_by_keys([path.tokens[0] for path in paths])
    ):  # jones_17, jones_18
        yield by_first_token
    # There are more patients than scan types, so the token that varies most may be the patient: LUNG1-001, LUNG2-002.
    subkey_count, patient_count = len({path.subkey for path in paths} - {()}), len(set(default))
    by_subkey = group_by_keys([path.subkey or path.key for path in paths])
    has_digits_only_in_keys = all(_has_digit(path.key) and not _has_digit("".join(path.subkey)) for path in paths)
    if subkey_count > patient_count or (subkey_count == patient_count and not has_digits_only_in_keys):
        yield group_by_keys([(patient, path.subkey) for patient, path in zip(default, paths, strict=True)])
        yield by_subkey
    elif subkey_count > max(2, patient_count / 2) and group_by_keys(default, by_subkey) == by_subkey:
        yield by_subkey  # 17_jones and 18_jones


def _remove_common_tokens(paths: list[_SplitPath]) -> list[_SplitPath]:
    """Remove tokens that all paths share, as in ``BraTS2021_00001`` or ``jones/t1``: they identify no patient."""
    while all(len(path.tokens) > 1 for path in paths):
        first_tokens, keys = {path.tokens[0] for path in paths}, {path.key for path in paths}
        if len(first_tokens) == 1 and not _has_digit(*first_tokens):
            paths = [_SplitPath.from_tokens(path.tokens[1:]) for path in paths]
        elif len(keys) == 1 and (len(first_tokens) > 1 or all(_has_digit("".join(path.suffix)) for path in paths)):
            paths = [_SplitPath.from_tokens(path.prefix + path.suffix) for path in paths]
        else:
            break
    return paths


def _is_plausible_grouping(grouping: Grouping) -> bool:
    """Return False for a few large groups, which are hospitals or diagnoses."""
    return len(set(grouping)) >= min(FOLD_COUNT, math.sqrt(len(grouping)))


def _merge_with_ids(by_path: Grouping, ids: Sequence[str | None], studies: Sequence[str | None]) -> Grouping:
    """Group by ``ids``. Paths and studies apply only to scans without an ID, and join those to scans that have one."""
    unidentified = {patient for patient, patient_id in zip(by_path, ids, strict=True) if not patient_id}
    paths = [patient if patient in unidentified else None for patient in by_path]
    studies = [None if patient_id else study for patient_id, study in zip(ids, studies, strict=True)]
    return group_by_keys(ids, paths, studies)


def _has_unreliable_ids(by_id: Grouping, path_groupings: Sequence[Grouping], studies: Sequence[str | None]) -> bool:
    """Return whether the paths suggest that an anonymizer gave many patients one ID, or each visit its own ID."""
    by_path, directories = path_groupings[0], defaultdict(set)
    for patient, directory in zip(by_id, group_by_keys(by_path, studies), strict=True):
        directories[patient].add(directory)
    if max(map(len, directories.values())) > (1 if len(directories) == 1 else _MAX_DIRECTORIES_PER_ID):
        return True
    return len(path_groupings) == 1 and _is_plausible_grouping(by_path) and group_by_keys(by_id, by_path) != by_id


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))
