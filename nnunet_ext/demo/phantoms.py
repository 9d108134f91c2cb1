"""Synthetic CT scans of an upper abdomen, with a liver (label 1) and tumors in it (label 2).

No intensity threshold segments them: the spleen and kidneys are as bright as some livers, and muscle and the stomach
as dark as the tumors.
"""

import numpy as np
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from nnunet_ext.imaging.geometry import Grid, reorient_image
from nnunet_ext.imaging.resampling import Resampler

SIZE = np.array([80, 64, 48])  # voxels along x, y and z
SPACING = np.array([3.75, 3.75, 4.0])  # millimeters
ORIENTATIONS = ("LPS", "RAS", "LAS")  # as in LiTS


def generate_phantom(seed: int, coarse: bool = False) -> tuple[sitk.Image, sitk.Image]:
    """Return a scan in Hounsfield units and its mask. ``coarse`` doubles the spacing, with the same anatomy."""
    generator = np.random.default_rng(seed)
    size, spacing = SIZE, SPACING * generator.uniform(0.97, 1.03)
    axes = [(np.arange(count) - (count - 1) / 2) * step for count, step in zip(size, spacing, strict=True)]
    points = np.stack(np.meshgrid(*axes[::-1], indexing="ij")[::-1], axis=-1)  # LPS coordinates
    points = points + 5 * np.sin(points[..., [1, 2, 0]] / 35 + generator.uniform(0, 2 * np.pi, 3))  # deforms all shapes
    points = points * generator.uniform(0.95, 1.1, 3) + generator.uniform(-6, 6, 3)

    def make_ellipsoid(center: tuple[float, ...] | np.ndarray, radii: tuple[float, ...] | np.ndarray) -> np.ndarray:
        return (((points - center) / radii) ** 2).sum(-1) <= 1

    def sample_organ(center: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        return make_ellipsoid(center + generator.uniform(-5, 5, 3), radii * generator.uniform(0.9, 1.1, 3))

    cavity = make_ellipsoid((0, 0, 0), (122, 88, np.inf))
    liver = cavity & (sample_organ((-62, -2, 10), (62, 68, 68)) | sample_organ((-8, -42, 32), (62, 32, 36)))
    parenchyma = generator.uniform(100, 120)
    scan = np.full(size[::-1], -1000.0)
    for region, hounsfield in [
        (make_ellipsoid((0, 0, 0), (144, 110, np.inf)), -100),  # fat
        (make_ellipsoid((0, 0, 0), (134, 100, np.inf)), 50),  # muscle
        (cavity, -90),
        (cavity & sample_organ((58, -22, 5), (30, 32, 45)), 35),  # stomach
        (cavity & sample_organ((84, 42, 25), (24, 28, 40)), parenchyma + generator.uniform(0, 25)),  # spleen
        (sample_organ((-50, 55, -72), (20, 20, 35)) | sample_organ((52, 55, -55), (20, 20, 35)), 150),  # kidneys
        (make_ellipsoid((14, 36, 0), (11, 11, np.inf)), 180),  # aorta
        (make_ellipsoid((0, 72, 0), (19, 19, np.inf)), 400),  # spine
        (liver, parenchyma),
    ]:
        scan[region] = hounsfield
    mask = liver.astype(np.uint8)
    for _ in range(generator.integers(1, 4)):
        direction = generator.normal(size=3)
        center = direction / np.linalg.norm(direction) * generator.uniform(10, 36) + (-60, -4, 12)
        tumor = liver & make_ellipsoid(center, generator.uniform(16, 28, 3))
        scan[tumor], mask[tumor] = parenchyma - generator.uniform(50, 70), 2
    scan = gaussian_filter(scan, 2 / spacing[::-1])
    if coarse:
        size, spacing = size // 2, spacing * 2
        downsampler = Resampler(scan.shape, size[::-1].tolist(), order=1)
        scan, mask = downsampler.resample_values(scan), downsampler.resample_labels(mask)
    scan = scan + generator.normal(0, generator.uniform(8, 14), scan.shape)

    grid, orientation = Grid(tuple(size), np.diag([*spacing, 1])), ORIENTATIONS[seed % len(ORIENTATIONS)]
    return reorient_image(grid.create_image(scan.round().astype(np.int16)), orientation), reorient_image(
        grid.create_image(mask), orientation
    )
