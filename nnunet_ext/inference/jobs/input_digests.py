"""The digests of a prediction's inputs: the scan, the models and the settings."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nnunet_ext.formats.digests import compute_image_digest, compute_image_file_digest
from nnunet_ext.formats.plans import get_model_settings
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.scan_loader import Channel, read_case_channels
from nnunet_ext.inference.settings import Settings
from nnunet_ext.utils.digest_cache import get_cached_digest

if TYPE_CHECKING:
    from nnunet_ext.inference.model import Model

SETTINGS_WITHOUT_EFFECT = ("device", "sums_on_device", "save_probabilities", "check_hounsfield")  # on the mask


def compute_model_digest(stages: Sequence["Model"]) -> str:
    """Return the digest of all members of an ensemble and all stages of a cascade."""
    descriptions = [
        [
            get_model_settings(model.plans.plans, model.configuration_name),
            model.dataset.get_sources(),
            list(model.weight_digests.values()),
            [
                model.trainer_name,
                model.mirror_axes,
                model.largest_only,
                next(iter(model.orientations), None),
            ],
        ]
        for model in stages
    ]
    return compute_json_digest(descriptions)


def select_effective_settings(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name not in SETTINGS_WITHOUT_EFFECT}


def compute_scan_digest(case: Case, read: Callable[[], list[Channel]] | None = None) -> str:
    """Return the cached digest of the voxels and geometry of all channels. ``read`` replaces ``read_case_channels``."""
    if not case.series:
        return compute_json_digest({index: compute_image_file_digest(file) for index, file in case.channels.items()})
    read = read or functools.partial(read_case_channels, case)
    # One archive or multi-frame file may contain several series, so the files alone do not identify the entry.
    return get_cached_digest(f"dicom {case.name}", case.files, lambda: compute_image_digest(read()[0].image))


def read_case(case: Case) -> tuple[str, list[Channel]]:
    """Return the scan's digest and channels. The digest is taken first, so a concurrent write cannot go unnoticed."""
    read = functools.cache(functools.partial(read_case_channels, case))
    return compute_scan_digest(case, read), read()
