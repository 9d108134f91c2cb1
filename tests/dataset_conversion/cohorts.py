"""Small cohorts as users store them, and the results of converting them."""

import numpy as np
import SimpleITK as sitk

from tests.imaging.builders import make_box_contour

MASK = np.zeros((5, 7, 9), np.uint8)
MASK[1:3, 1:6, 1:7] = 1
MASK[2, 2:4, 3:5] = 2
CONTOURS = {
    "Liver": [make_box_contour(1, 7, 1, 6, 1), make_box_contour(1, 7, 1, 6, 2)],
    "GTV_1": [make_box_contour(3, 5, 2, 4, 2)],
}


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def read_masks(dataset):
    return {path.name: sitk.ReadImage(str(path)) for path in sorted((dataset / "labelsTr").iterdir())}
