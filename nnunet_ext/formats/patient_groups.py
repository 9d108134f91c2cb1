"""A user's table of the patient of each case. Its patient keys may be names, so they are never written anywhere."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

from nnunet_ext.formats.case_names import format_channel_stem, normalize_case_name, split_channel
from nnunet_ext.formats.csv_reader import read_csv
from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.imaging.reading.raster import get_raster_stem
from nnunet_ext.utils.errors import UserError, format_truncated_list

GROUPS_FILE = "groups.csv"  # in a dataset's directory


def read_patient_table(file: Path) -> dict[str, str]:
    """Return the column ``patient`` by the column ``case``, which has a case's name, its mask's or its scan's."""
    patients: dict[str, str] = {}
    by_scan_name: dict[str, str] = {}
    for row in read_csv(file, ("case", "patient")):
        # Spellings of one key must match, or a patient would leak between folds.
        patient = " ".join(unicodedata.normalize("NFKC", row.cells["patient"]).casefold().split()).removesuffix(".")
        name = row.cells["case"]
        case = normalize_case_name(get_image_stem(name) or get_raster_stem(name) or name)
        if patients.setdefault(case, patient) != patient:
            raise UserError(f"{row.location} gives the case {case} a second patient. Keep one line for it.")
        if (parts := split_channel(case))[1] == 0:
            by_scan_name[parts[0]] = patient
    return by_scan_name | patients


def validate_groups_file(dataset_directory: Path, cases: Collection[str]) -> None:
    """Reject a dataset's ``groups.csv`` that both omits some of ``cases`` and lists unknown ones, as a typo would."""
    if not (file := dataset_directory / GROUPS_FILE).exists():
        return
    listed, names = read_patient_table(file).keys(), set(map(normalize_case_name, cases))
    test_stems = (get_image_stem(path.name) or path.stem for path in dataset_directory.glob("imagesTs/*"))
    known = names | {normalize_case_name(split_channel(stem)[0]) for stem in test_stems}
    unknown = [
        name for name in listed if known.isdisjoint({name, split_channel(name)[0], format_channel_stem(name, 0)})
    ]
    if unknown and (omitted := sorted(names - listed)):
        raise UserError(
            f"{file} lists {format_truncated_list(map(repr, unknown))}, which the dataset does not contain, and omits "
            f"{format_truncated_list(omitted)}. Correct the names, or delete those lines."
        )


def read_groups(file: Path, cases: Collection[str], optional_cases: Collection[str] = ()) -> dict[str, str]:
    """Return the patients of ``cases``, which the table must list, and of those ``optional_cases`` that it lists."""
    patients = read_patient_table(file)
    if missing := [case for case in cases if case not in patients]:
        raise UserError(
            f"{file} names no patient for {format_truncated_list(missing)}. Add a line for each, spelled like its file."
        )
    return {case: patients[case] for case in (*cases, *optional_cases) if case in patients}
