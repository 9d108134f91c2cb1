"""Reads the class probabilities that nnU-Net saves with a mask."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.geometry import Grid, reorient_array, reorient_image
from nnunet_ext.utils.errors import UserError


def get_probability_path(mask_path: Path) -> Path:
    return (mask_path.with_suffix("") if mask_path.suffix.lower() == ".gz" else mask_path).with_suffix(".npz")


def read_probabilities(
    path: Path, mask: sitk.Image, max_channel_count: int, has_regions: bool = False, is_reoriented: bool = False
) -> np.ndarray:
    """Return the probabilities with shape (channels, *mask array shape).

    nnU-Net saves them in the axis order of the mask or, after a reorienting reader, in RAS, and the file does not say
    which. The order that agrees better with ``mask`` is used. For an empty mask, ``is_reoriented`` decides.
    """
    foreground = sitk.GetArrayViewFromImage(mask) > 0
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo("probabilities.npy").file_size > 8 * max_channel_count * foreground.size + 2**12:
                raise ValueError(f"it is too large for {max_channel_count} classes on the grid of the mask")
            with archive.open("probabilities.npy") as stream:
                stored = np.lib.format.read_array(stream)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, MemoryError) as error:
        raise UserError(f"Cannot read the probabilities in {path}: {error}. Predict again, or delete it.") from error
    target = Grid.from_image(mask)
    grids = [target, Grid.from_image(reorient_image(mask))][:: -1 if is_reoriented else 1]
    if foreground.ndim == 2 and stored.shape[1:] == (1, *foreground.shape):  # nnU-Net's 2D images have three axes.
        stored, grids = stored[:, 0], [target]
    grids = [grid for grid in grids if grid.size[::-1] == stored.shape[1:]]
    if not grids or not len(stored) or not np.isfinite(stored.sum(dtype=np.float64)):
        raise UserError(
            f"{path} has shape {stored.shape}, expected finite probabilities for a mask of shape {foreground.shape}. "
            "Predict again."
        )
    scores = stored.max(axis=0) if has_regions else 1 - stored[0]
    grid = max(grids, key=lambda grid: reorient_array(scores, grid, target, path)[foreground].sum(dtype=np.float64))
    return np.stack([reorient_array(channel, grid, target, path) for channel in stored])
