"""Measure the effect of histogram equalization before thresholding on the lung masks of real scans.

python measurements/lung_threshold.py

Equalizing keeps the order of values, so a threshold after it is a threshold in Hounsfield units that depends on the
scan's histogram. This finds that value, at the middle of the equalized scale and by Otsu's method, and makes the mask
with it. Each scan is used unchanged, cropped to the body (a tight field of view) and padded with air (a wide one).
"""

import numpy as np
import SimpleITK as sitk
from inputs import find_real_data
from skimage import exposure, filters

from nnunet_ext.imaging import lungs
from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError


def create_fields_of_view(scan: sitk.Image) -> dict[str, sitk.Image]:
    _, rows, columns = find_bounding_box(sitk.GetArrayViewFromImage(sitk.BinaryErode(scan > -200, (5, 5, 0))))
    margin = (scan.GetWidth() // 5, scan.GetHeight() // 5, 0)
    return {"full": scan, "tight": scan[columns, rows, :], "wide": sitk.ConstantPad(scan, margin, margin, -1000)}


def measure_liters(scan: sitk.Image, threshold: float) -> float:
    lungs.AIR_THRESHOLD_HU = threshold
    try:
        return sitk.GetArrayFromImage(lungs.lung_mask(scan)).sum() * np.prod(scan.GetSpacing()) / 1e6
    except UserError:
        return 0.0


def main() -> None:
    fixed = lungs.AIR_THRESHOLD_HU
    for directory in sorted(find_real_data("lidc/dicom").iterdir()):
        for view, scan in create_fields_of_view(read_image(directory)).items():
            values = sitk.GetArrayFromImage(scan).clip(-1024, None)
            equalized = exposure.equalize_hist(values)
            levels = {"middle": 0.5, "Otsu": filters.threshold_otsu(equalized)}
            thresholds = {"fixed": fixed} | {name: values[equalized > level].min() for name, level in levels.items()}
            results = (
                f"{name} {value:5d} HU, {measure_liters(scan, value):.2f} l" for name, value in thresholds.items()
            )
            print(f"{directory.name} {view:5}:", "; ".join(results))


if __name__ == "__main__":
    main()
