"""The measurements, the overlay and the HTML page of one case, for ``predict`` and ``measure``."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.imaging.overlay import overlay_png
from nnunet_ext.inference.jobs.case_page import render_case_page
from nnunet_ext.inference.jobs.records import CaseRecord
from nnunet_ext.inference.measurement.label_context import LabelContext
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan
from nnunet_ext.inference.measurement.volumetry import measure_mask

LARGE_SCAN_VOXELS = 2**26  # The work on a larger scan is not overlapped, since each thread needs copies of it.
_REPORT_VERSION = 1  # Raise it to have existing masks measured again.


def list_report_files(case_name: str) -> tuple[str, str]:
    return f"overlays/{case_name}.png", f"pages/{case_name}.html"


@dataclass(frozen=True)
class CaseReporter:
    """``window`` is the intensity range of the overlay. By default it depends on the scan."""

    context: LabelContext
    window: tuple[float, float] | None = None

    @cached_property
    def digest(self) -> str:
        """Identifies everything besides the scan and the mask that a report depends on."""
        context = self.context
        options = [context.labels.structures, context.organs, context.profiles, context.size_ranges]
        return compute_json_digest([_REPORT_VERSION, msgspec.to_builtins(options), context.validation_dice])

    def write_report(
        self, scan: LabeledScan, record: CaseRecord, staging: Path, has_overlay: bool = False
    ) -> CaseRecord:
        """Write the files of ``list_report_files`` below ``staging``, and return ``record`` with the measurements.

        The status ``ok`` marks a prediction of the model in ``context``. It gets that model's scores, and becomes
        ``doubtful`` if it is implausible.
        """
        overlay_path, page_path = (staging / name for name in list_report_files(record.case))
        structures, notes = self.context.labels.structures, [record.note]
        organs = self.context.find_organs(scan)
        if self.context.labels.ignore is not None and (ignored := scan.mask == self.context.labels.ignore).any():
            notes.append(f"{ignored.mean():.1%} of the voxels have the ignore label, and are not measured.")
            scan = replace(scan, mask=np.where(ignored, 0, scan.mask))
        with ThreadPoolExecutor(1) as executor:
            overlay = None if has_overlay else executor.submit(self._write_overlay, scan, record.case, overlay_path)
            if overlay and scan.mask.size > LARGE_SCAN_VOXELS:
                overlay.result()
            (volumes, lesions), axes = measure_mask(scan, structures, organs)
            doubts: Sequence[str] = ()
            if record.status == "ok":
                doubts = self.context.find_doubts(volumes)
                for row in volumes:
                    if row["label"] in self.context.validation_dice:
                        row["validation_dice"] = round(self.context.validation_dice[row["label"]], 4)
                    if row["label"] in record.agreement:
                        row["agreement"] = round(record.agreement[row["label"]], 4)
            record = msgspec.structs.replace(
                record,
                status="doubtful" if doubts else record.status,
                note=" ".join(filter(None, [*doubts, *notes])),
                volumes=volumes,
                lesions=lesions,
                report_digest=self.digest,
            )
            page_path.parent.mkdir(exist_ok=True)
            page_path.write_bytes(render_case_page(scan, record, axes, structures))
            if overlay:
                overlay.result()
        return record

    def _write_overlay(self, scan: LabeledScan, title: str, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        labels, mask = self.context.labels.structures, scan.create_mask_image()
        path.write_bytes(overlay_png(scan.image, prediction=mask, labels=labels, title=title, window=self.window))
