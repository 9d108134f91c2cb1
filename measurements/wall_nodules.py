"""Measure the fraction of a nodule on the lung wall that the lung mask includes, in synthetic scans.

python measurements/wall_nodules.py

Each of LUNA16's lung masks is filled with -850 HU in a body of 40 HU. A nodule is the part of a sphere, centered on a
random point of the lung's surface, that is inside the lung.
"""

from collections import defaultdict

import numpy as np
import SimpleITK as sitk
from inputs import find_real_data
from scipy import ndimage

from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.imaging.lungs import lung_mask

MIN_DISTANCE_MM = 90


def main() -> None:
    rng, fractions_by_diameter = np.random.default_rng(0), defaultdict(list)
    for path in sorted(find_real_data("luna16/seg-lungs-LUNA16").glob("*.mhd")):
        reference = sitk.ReadImage(path)[::2, ::2, :]
        labels, spacing = sitk.GetArrayFromImage(reference), np.array(reference.GetSpacing()[::-1])
        lungs = np.isin(labels, (3, 4))
        body = ndimage.binary_fill_holes(ndimage.binary_dilation(lungs.any(0), iterations=14))
        healthy = np.where(labels > 0, -850, np.where(body, 40, -1000)).astype(np.int16)
        mask = sitk.GetArrayFromImage(lung_mask(create_image_like(healthy, reference)))
        print(f"{path.name}: {mask[lungs].mean():.2%} of the lungs, in {mask.sum() / lungs.sum():.2f}x the volume")

        inside, surface = np.argwhere(lungs), np.argwhere(lungs & ~ndimage.binary_erosion(lungs))
        for diameter in (10, 20, 30) * 3:
            centers = []
            for point in rng.permutation(surface)[:200]:
                if all(np.linalg.norm((point - center) * spacing) > MIN_DISTANCE_MM for center in centers):
                    centers.append(point)
            nodules = [tuple(inside[np.linalg.norm((inside - c) * spacing, axis=1) <= diameter / 2].T) for c in centers]
            scan = healthy.copy()
            for nodule in nodules:
                scan[nodule] = 30
            mask = sitk.GetArrayFromImage(lung_mask(create_image_like(scan, reference)))
            fractions_by_diameter[diameter] += [mask[nodule].mean() for nodule in nodules]
    for diameter, fractions in fractions_by_diameter.items():
        print(f"{diameter} mm: {fractions.count(1)} of {len(fractions)} fully included; minimum {min(fractions):.0%}")


if __name__ == "__main__":
    main()
