"""Create composite scans with the class imbalance of a real patch, by pasting real nodules into a real lung.

    python measurements/nodules_in_lung.py DIRECTORY

Each of 200 nodules is pasted at a random position in the lung of one slab without nodules, and 192 x 192 pixels near
it become a case. All cases share that slab, so the data shows whether a loss finds nodules, not how well.
"""

import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from inputs import find_real_data
from scipy import ndimage

from nnunet_ext.imaging.lungs import lung_mask
from nnunet_ext.imaging.reading import read_image, write_image

CASE_COUNT, SIDE = 200, 192


def main(output_directory: Path) -> None:
    slab, rng = read_image(find_real_data("lidc/dicom") / "LIDC-IDRI-0002"), np.random.default_rng(0)
    ct, lung = sitk.GetArrayFromImage(slab), sitk.GetArrayFromImage(lung_mask(slab)) > 0
    positions = np.argwhere(ndimage.binary_erosion(lung.all(0), iterations=20))
    sizes = []
    for file in rng.permutation(sorted(find_real_data("lidc/nodules/masks").iterdir())):
        nodule, mask = (sitk.GetArrayFromImage(read_image(f)) for f in (file.parents[1] / "images" / file.name, file))
        if len(sizes) == CASE_COUNT or len(mask) > len(ct) or max(mask.shape) > SIDE // 3:
            continue
        center = rng.choice(positions)
        first = [rng.integers(len(ct) - len(mask) + 1), *(center - np.array(mask.shape[1:]) // 2)]
        box = tuple(slice(start, start + length) for start, length in zip(first, mask.shape, strict=True))
        weight = ndimage.gaussian_filter(ndimage.maximum_filter(mask > 0, (1, 5, 5)).astype(float), (0, 1, 1))
        scan, target = ct.copy(), np.zeros(ct.shape, np.uint8)
        scan[box], target[box] = weight * nodule + (1 - weight) * ct[box], mask > 0
        corner = (center - SIDE // 2 + rng.integers(-SIDE // 4, SIDE // 4, 2)).clip(0, ct.shape[1] - SIDE)
        for subdirectory, array in {"images": scan, "masks": target}.items():
            image = sitk.GetImageFromArray(array[:, corner[0] : corner[0] + SIDE, corner[1] : corner[1] + SIDE])
            image.SetSpacing(slab.GetSpacing())
            write_image(image, output_directory / subdirectory / file.name)
        sizes.append(target.sum())
    print(f"{len(sizes)} cases, with {len(ct) * SIDE**2 / np.mean(sizes):.0f} voxels for each voxel of a nodule")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
