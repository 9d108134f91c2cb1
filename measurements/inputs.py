"""The inputs of the measurements: real data from the directory NNUNET_EXT_DATA, or a phantom where that suffices."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measure import run_command

from nnunet_ext.demo.phantoms import generate_phantom
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.trainers.reference_plans import create_liver_plans

DATA_ENV_VAR = "NNUNET_EXT_DATA"
PATIENT = "ircadb/3Dircadb1.17"


def find_real_data(name: str) -> Path:
    if not os.environ.get(DATA_ENV_VAR) or not (path := Path(os.environ[DATA_ENV_VAR], name)).exists():
        sys.exit(f"Set {DATA_ENV_VAR} to a directory of real data that contains {name}: see measurements/README.md.")
    return path.resolve()


def load_liver_case() -> tuple[sitk.Image, sitk.Image]:
    """Load patient 17 of 3D-IRCADb or, without real data, a phantom of that size and spacing."""
    if not os.environ.get(DATA_ENV_VAR):
        print(f"{DATA_ENV_VAR} is not set, so the scan is a phantom.", flush=True)
        return _generate_large_phantom()
    with tempfile.TemporaryDirectory() as raw:
        roots = dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), raw)
        run_command(["nnunet-ext", "convert", "ircadb", find_real_data(PATIENT)], roots)
        scan, mask = (
            read_image(next(Path(raw).glob(f"*/{subdirectory}/*"))) for subdirectory in ("imagesTr", "labelsTr")
        )
    return scan, mask


def _generate_large_phantom() -> tuple[sitk.Image, sitk.Image]:
    scan, mask = generate_phantom(seed=0)
    grid = sitk.Image(512, 512, 119, sitk.sitkUInt8)
    grid.SetSpacing((0.743, 0.743, 1.6))
    grid.SetOrigin((-40, -70, 0))
    values = sitk.GetArrayFromImage(sitk.Resample(scan, grid, interpolator=sitk.sitkLinear, defaultPixelValue=-1000))
    noise = np.random.default_rng(0).integers(-20, 21, values.shape, np.int16)  # It must compress as a scan does.
    return create_image_like(values + noise, grid), sitk.Resample(mask, grid, interpolator=sitk.sitkNearestNeighbor)


def create_liver_fingerprint() -> dict:
    """Create the fingerprint of a single case with the medians of LiTS."""
    plans = create_liver_plans()
    return {
        "spacings": [plans["original_median_spacing_after_transp"]],
        "shapes_after_crop": [plans["original_median_shape_after_transp"]],
        "median_relative_size_after_cropping": 1.0,
        INTENSITY_PROPERTIES_KEY: plans[INTENSITY_PROPERTIES_KEY],
    }
