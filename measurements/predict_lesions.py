"""Whether the tiles that ``--fast`` skips cost lesions: it is compared with running every tile.

    python measurements/predict_lesions.py WORK [MODEL SCANS LABELS]

A true lesion counts as found if any of its voxels is labeled. Without a model of your own, a small network is trained
on synthetic data: faint spheres of 2 to 8 voxels across in noise, with no organ around them that would keep tiles from
being skipped. About half lie where eight tiles of the first pass meet.
"""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from measure import run_command
from predict import compare_masks
from predict_small_model import build_planned_network, create_small_plans, write_model
from skimage import measure

from nnunet_ext.imaging.reading import write_image
from nnunet_ext.inference.sliding_window.tiles import Tiling

DIAMETERS = (2, 4, 6, 8)  # voxels
CONTRAST = 5  # standard deviations of the noise
TILE, SIDES = 64, (200, 216, 232)
RANDOM = np.random.default_rng(0)


def create_sphere(center: np.ndarray, diameter: int) -> tuple[np.ndarray, ...]:
    """Return the indices of a sphere around the corner between ``center`` and the voxel before it."""
    offsets = np.argwhere(np.ones((8, 8, 8))) - 4
    return tuple((center + offsets[np.linalg.norm(offsets + 0.5, axis=1) <= diameter / 2]).T)


def create_phantom(side: int, spheres: list[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, np.ndarray]:
    target = np.zeros((side,) * 3, np.uint8)
    for voxels in spheres:
        target[voxels] = 1
    return RANDOM.standard_normal(target.shape, np.float32) - np.float32(CONTRAST) * target, target


def train_network(network: torch.nn.Module, steps: int = 600) -> None:
    optimizer = torch.optim.Adam(network.parameters(), 5e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        spheres = [create_sphere(RANDOM.integers(4, 28, 3), diameter) for diameter in DIAMETERS]
        image, target = map(torch.from_numpy, create_phantom(32, spheres))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(image[None, None]), target[None].long()).backward()
        optimizer.step()
        schedule.step()


def create_synthetic_inputs(work: Path) -> tuple[Path, Path, Path]:
    plans = create_small_plans(kernel_size=3)
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": [TILE] * 3, "spacing": [1, 1, 1], "normalization_schemes": ["NoNormalization"]}
    configuration["architecture"]["arch_kwargs"]["norm_op"] = "torch.nn.BatchNorm3d"  # Independent of the tile's size.
    train_network(network := build_planned_network(plans, 2))
    write_model(work / "model", plans, network, 2)
    for side in SIDES:
        starts = np.array(Tiling([side] * 3, [TILE] * 3, 0.5, sparse=True).required[0])
        corners = list(itertools.product((starts[:-1] + TILE + starts[1:]) // 2, repeat=3))[:27]
        centers = [*np.array(corners), *RANDOM.integers(4, side - 4, (len(corners), 3))]
        spheres = list(map(create_sphere, centers, RANDOM.choice(DIAMETERS, len(centers))))
        for directory, array in zip(("scans", "labels"), create_phantom(side, spheres), strict=True):
            write_image(sitk.GetImageFromArray(array), work / directory / f"spheres{side}.nii.gz")
    return work / "model", work / "scans", work / "labels"


def main(work: Path, *provided: Path) -> None:
    model, scans, labels = provided or create_synthetic_inputs(work)
    for flag in ("disable_tta", "fast"):
        argv = ["nnunet-ext", "predict", "-m", model, "-i", scans, "-o", work / flag, f"--{flag}", "--allow_non_hu"]
        output = run_command(argv).output
    skipped = list(map(int, re.findall(r"Skipped (\d+) of", output)))
    print(f"{sum(skipped)} tiles were skipped, in {len(skipped)} scans")
    lesions = []
    for path in (work / "fast").glob("*.nii.gz"):
        directories = (labels, work / "disable_tta", work / "fast")
        target, dense, fast = (
            sitk.GetArrayFromImage(sitk.ReadImage(directory / path.name)) for directory in directories
        )
        for lesion in measure.regionprops(measure.label(target > 0)):
            voxels = tuple(lesion.coords.T)
            lesions.append((lesion.area, dense[voxels].any(), fast[voxels].any()))
    sizes, dense, fast = np.array(lesions, int).T
    for low, high in itertools.pairwise([0, 8, 64, 512, np.inf]):
        found = dense * (low < sizes) * (sizes <= high)
        print(f"{low + 1} to {high} voxels: {(found > fast).sum()} lost of the {found.sum()} that every tile finds")
    print(compare_masks(work / "fast", work / "disable_tta"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
