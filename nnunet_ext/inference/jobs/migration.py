"""Migration of records of formats 1 and 2, which identified files by their bytes or timestamps, to content digests."""

import zlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nnunet_ext.formats.digests import compute_image_file_digest, compute_legacy_digest
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.jobs.input_digests import SETTINGS_WITHOUT_EFFECT
from nnunet_ext.inference.jobs.records import CaseRecord, LegacyDigests, PredictionInputs
from nnunet_ext.inference.settings import Settings

if TYPE_CHECKING:
    from nnunet_ext.inference.model import Model


class RecordMigrator:
    """Recomputes the old checksums from the current files. Where they match, the content digests replace them."""

    def __init__(self, stages: Sequence["Model"], settings: Settings) -> None:
        self._stages, self._settings = stages, settings

    def migrate_record(
        self, record: CaseRecord, case: Case, mask: Path, first_stage: Path | None, current: PredictionInputs
    ) -> CaseRecord:
        """``mask`` exists, and ``current`` is what a new prediction of ``case`` would be made from."""
        legacy, digest = record.legacy or LegacyDigests(), compute_image_file_digest(mask)
        record = replace(
            record, legacy=None, mask=mask.name, inputs=self._migrate_inputs(legacy, case, first_stage, current)
        )
        if zlib.crc32(mask.read_bytes()) in (legacy.mask, *legacy.masks):
            return replace(record, files=record.files | {mask.name: [digest]}, mask_digest=digest)
        return record

    def _migrate_inputs(
        self, legacy: LegacyDigests, case: Case, first_stage: Path | None, current: PredictionInputs
    ) -> PredictionInputs | None:
        if legacy.inputs is not None and self._matches_format_1(
            legacy.inputs, [*case.files, *filter(None, [first_stage])]
        ):
            return current
        if "scan" not in (sources := legacy.made_from.sources):
            return None
        if sources["scan"] != _compute_format_2_scan_digest(case):
            return PredictionInputs(sources["scan"])
        has_same_first_stage = sources.get("first stage") == (first_stage and compute_legacy_digest(first_stage))
        # That digest covers one file of a series. Only sizes and timestamps were recorded of the others.
        states = [[file.stat().st_size, file.stat().st_mtime_ns] for file in case.files]
        if not has_same_first_stage or (case.series and sources.get("files") != compute_json_digest(states)):
            return PredictionInputs(current.scan)
        return replace(current, model=sources.get("model"), settings=sources.get("settings", {}))

    def _matches_format_1(self, checksum: int, files: Sequence[Path]) -> bool:
        """That release reoriented no scan to the training orientation, and read every file as ITK does."""
        if self._settings.orientation or any(
            model.reads_as_nibabel or (model.orientations and not model.reorients) for model in self._stages
        ):
            return False
        states = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return checksum == zlib.crc32(ascii(states).encode(), self._format_1_model_checksum)

    @cached_property
    def _format_1_model_checksum(self) -> int:
        import torch

        fields = asdict(self._settings) | dict(zip(SETTINGS_WITHOUT_EFFECT, (None, True, False, True), strict=True))
        settings = ", ".join(f"{name}={value!r}" for name, value in fields.items() if name != "orientation")
        models = self._stages[::-1]
        descriptions = [
            (
                model.plans.plans,
                model.dataset.get_shareable_content(),
                model.trainer_name,
                model.largest_only,
            )
            for model in models
        ]
        checksum = zlib.crc32(f"(Settings({settings}), {descriptions!a})".encode())
        for weight in (weight for model in models for weights in model.weights for weight in weights.values()):
            checksum = zlib.crc32(weight.flatten().view(torch.uint8).numpy().data, checksum)
        return checksum


def _compute_format_2_scan_digest(case: Case) -> str:
    if case.series:
        return case.series.compute_sample_digest()
    headers = [file for file in case.files if file.suffix.lower() in (".mhd", ".nhdr")]
    detached = [file.with_suffix(suffix) for file in headers for suffix in (".raw", ".zraw", ".raw.gz")]
    return compute_json_digest([compute_legacy_digest(file) for file in [*case.files, *detached] if file.exists()])
