"""The labels of the two liver datasets, and the tumor burden by which their folds are balanced."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import SimpleITK as sitk

from nnunet_ext.dataset_conversion.writer import CaseData, DatasetMetadata
from nnunet_ext.utils.errors import UserError

LiverLabels = Literal["liver-tumour", "liver", "tumour", "regions"]
LIVER, TUMOR = 1, 2
_LABELS: dict[LiverLabels, Mapping[str, int | Sequence[int]]] = {
    "liver-tumour": {"liver": LIVER, "tumour": TUMOR},
    "liver": {"liver": LIVER},
    "regions": {"liver": [LIVER, TUMOR], "tumour": [TUMOR]},
    "tumour": {"tumour": 1},
}


def create_liver_metadata(dataset_id: int, name: str, source: str, labels: LiverLabels) -> DatasetMetadata:
    if labels not in _LABELS:
        raise UserError(f"labels is {labels!r}, expected one of {', '.join(_LABELS)}.")
    extra_fields = {"regions_class_order": [LIVER, TUMOR]} if labels == "regions" else {}
    return DatasetMetadata(dataset_id, name, source, ["CT"], _LABELS[labels], extra_fields=extra_fields)


def create_liver_case(scan: sitk.Image | Path, mask: sitk.Image, labels: LiverLabels, patient: str = "") -> CaseData:
    """Map ``mask`` to ``labels``. The burden is computed before that, so that all choices get the same folds."""
    values = sitk.GetArrayViewFromImage(mask)
    burden = np.count_nonzero(values == TUMOR) / (np.count_nonzero(values) or 1)
    if labels == "liver":
        mask = mask > 0
    elif labels == "tumour":
        mask = mask == TUMOR
    return CaseData([scan], mask, patient, float(burden))
