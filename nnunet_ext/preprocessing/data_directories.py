"""Separate data directories for plans that need different data.

nnU-Net's ResEnc plans name the data directory of the default plans. If the dataset changed between their creation,
their intensity statistics or spacings differ, and preprocessing for one would replace the data of the other.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nnunet_ext.datasets.preprocessed_data import DATA_RECORD_FILE, DataRecord
from nnunet_ext.formats.plans import Plans, get_data_settings, list_plans_files, resolve_configuration
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.utils.files import read_json, write_json

logger = logging.getLogger(__name__)


def separate_data_directories(file: Path, configurations: Sequence[str]) -> Plans:
    """Return the plans in ``file``, once no other plans need other data in the directories of ``configurations``.

    A shared directory stays with the plans after which it is named, or else with ``file``.
    """
    all_plans = list_plans_files(file.parent)
    plans = all_plans[file] = read_json(file)
    for identifier in {resolve_configuration(plans, name)["data_identifier"] for name in configurations}:
        users = [(path, name) for path in all_plans for name in _find_configurations(all_plans[path], identifier)]
        owner_file, owner = min(users, key=lambda user: (identifier != f"{user[0].stem}_{user[1]}", user[0] != file))
        owner_settings = Provenance({"plans": get_data_settings(all_plans[owner_file], owner)})
        for path, name in users:
            settings = {"plans": get_data_settings(all_plans[path], name)}
            if owner_settings.find_changes(settings) and name in _find_configurations(all_plans[path], identifier):
                source, target = file.parent / identifier, file.parent / f"{path.stem}_{name}"
                all_plans[path]["configurations"][name]["data_identifier"] = target.name
                record = DataRecord.read(source / DATA_RECORD_FILE)
                if record and "plans" in record.sources and not record.find_changes(settings) and not target.exists():
                    source.rename(target)
                write_json(path, all_plans[path])
                logger.info("%s of %s needs other data than %s, so it now uses %s.", name, path, owner_file, target)
    return plans


def _find_configurations(plans: Plans, identifier: str) -> Iterator[str]:
    """Yield the configurations that use the data directory ``identifier``. Invalid plans have none."""
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        for name in plans["configurations"]:
            if resolve_configuration(plans, name)["data_identifier"] == identifier and get_data_settings(plans, name):
                yield name
