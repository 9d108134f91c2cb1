"""What a trainer does to a dataset before it reads it: repairs, migrations, and the choice of the split."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from nnunet_ext.datasets.sampling import sample_class_locations
from nnunet_ext.formats.case_list import SPLITS_FILE, migrate_case_list, read_case_list
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import ALL_FOLD
from nnunet_ext.formats.labels import Labels
from nnunet_ext.formats.plans import Plans, list_plans_files, resolve_configuration
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.formats.splits import find_leaked_cases, load_splits
from nnunet_ext.upstream.preprocessed_cases import convert_case_properties, list_cases
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import read_json, recover_directories, write_json
from nnunet_ext.utils.paths import get_root_directory

logger = logging.getLogger(__name__)


def prepare_dataset(plans: Plans, configuration: str) -> None:
    """Make the dataset that ``plans`` name ready for training. Any number of processes may call this at once."""
    if not os.environ.get("nnUNet_preprocessed"):
        return
    directory = get_root_directory("nnUNet_preprocessed") / plans["dataset_name"]
    _validate_no_copy(directory, plans["plans_name"])
    if not (file := directory / "dataset.json").exists():
        return
    recover_directories(directory)
    for dataset_directory in filter(None, (find_raw_directory(directory.name), directory)):
        migrate_case_list(dataset_directory)
    identifier = resolve_configuration(plans, configuration)["data_identifier"]
    prepare_data_directory(directory / identifier, DatasetJson.read(file).labels)


def prepare_data_directory(directory: Path, labels: Labels) -> None:
    """Convert a configuration's data, if a later release of nnU-Net wrote it, to what the installed one reads."""
    convert_case_properties(directory, partial(sample_class_locations, labels=labels))


def update_dataset_name(directory: Path) -> None:
    """Write the name of a preprocessed dataset that was copied or renamed into its plans, where nnU-Net reads it."""
    for file, plans in list_plans_files(directory).items():
        if plans.get("dataset_name") != directory.name:
            write_json(file, plans | {"dataset_name": directory.name})
            logger.info("Changed dataset_name in %s from %s to %s.", file, plans.get("dataset_name"), directory.name)


def resolve_split(
    data_directory: Path, fold: int | str, do_split: Callable[[], tuple[list[str], list[str]]]
) -> tuple[list[str], list[str]]:
    """Return the training and validation cases of nnU-Net's ``do_split``, after writing or validating the splits."""
    if fold == ALL_FOLD:
        return do_split()
    directory = data_directory.parent
    raw_directory, file = find_raw_directory(directory.name), directory / SPLITS_FILE
    splits = load_splits(raw_directory, directory, list_cases(data_directory))
    if not file.exists():
        write_json(file, splits)
    training, validation = do_split()
    if int(fold) >= len(splits):
        patients = read_case_list(raw_directory, directory).patients
        leaked = find_leaked_cases({"train": training, "val": validation}, patients)
        if leaked or not training:
            outcome = f"validate on {format_truncated_list(leaked)} after training on the same patients"
            raise UserError(
                f"{file} has no fold {fold}, and a random one would {outcome if leaked else 'have no training case'}. "
                f"Choose a fold up to {len(splits) - 1}, or the fold {ALL_FOLD}."
            )
    return training, validation


def find_raw_directory(dataset_name: str) -> Path | None:
    """Return the raw dataset's directory if it exists. Training does not need it, and a cluster often lacks it."""
    directory = Path(os.environ["nnUNet_raw"], dataset_name) if os.environ.get("nnUNet_raw") else None
    return directory if directory and (directory / "dataset.json").is_file() else None


def open_raw_dataset(dataset_name: str) -> RawDatasetIndex | None:
    """Return the index of the raw dataset if it exists and is valid."""
    try:
        return RawDatasetIndex(directory) if (directory := find_raw_directory(dataset_name)) else None
    except (UserError, OSError) as error:
        logger.warning("The preprocessed data is not compared with the raw dataset: %s", error)
        return None


def _validate_no_copy(directory: Path, plans_name: str) -> None:
    """Reject a run whose plans may be those of a copy of ``directory``, and correct the copy.

    nnU-Net reads the plans from the requested dataset, but then uses the data and results directories that the plans
    name. A trainer is not told which dataset was requested.
    """
    copies = []
    for other in sorted(set(directory.parent.glob("Dataset*")) - {directory}):
        with suppress(UserError, OSError, LookupError, TypeError):
            if read_json(other / f"{plans_name}.json")["dataset_name"] == directory.name:
                copies.append(other)
                update_dataset_name(other)
    if copies:
        raise UserError(
            f'{format_truncated_list(copies)} was copied or renamed from {directory.name}, and "dataset_name" in its '
            "plans still named that dataset, whose data and results nnU-Net would have used. The entry is now "
            "corrected, if the file is writable. Run the command again."
        )
