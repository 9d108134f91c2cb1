"""Small plans, cases and raw datasets."""

import shutil

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.geometry import reorient_image
from nnunet_ext.utils.files import read_json, write_json

RESAMPLING = {"data": (False, 3), "seg": (True, 1), "probabilities": (False, 1)}
INTENSITIES = {"mean": 90.0, "std": 40.0, "percentile_00_5": -10.0, "percentile_99_5": 200.0}


def make_small_plans(spacing, schemes=("CTNormalization",), use_mask=False, transpose=(0, 1, 2), **overrides):
    configuration = {
        "architecture": {},
        "spacing": list(spacing),
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [use_mask] * len(schemes),
    }
    for kind, (is_seg, order) in RESAMPLING.items():
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": is_seg, "order": order, "force_separate_z": None}
    return {
        "transpose_forward": list(transpose),
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): INTENSITIES for channel in range(len(schemes))},
        "configurations": {"only": configuration | overrides},
    }


def make_small_case(seed=0, channels=1, shape=(14, 22, 19)):
    """An image with a margin of zeros, zeros that reach the margin and zeros that do not, and its labels 0, 1 and 2."""
    random = np.random.default_rng(seed)
    data = random.integers(1, 250, (channels, *shape)).astype(np.float32) * (random.random(shape) > 0.2)
    data[:, :, :2] = data[:, :, :, -3:] = 0
    seg = np.zeros((1, *shape), np.float32)
    seg[:, shape[0] // 4 :, 5:15, 4:12] = 1
    seg[:, shape[0] // 2 :, 7:11, 6:14] = 2
    return data, seg


def write_raw(root, name="Dataset007_Toy", cases=3, shape=(14, 22, 19), ending=".nii.gz", orientation="LPS", **fields):
    """A raw CT dataset whose cases differ in spacing. ``fields`` replace entries of dataset.json."""
    directory = root / name
    json_data = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "a": 1, "b": 2}, "file_ending": ending}
    json_data |= {"numTraining": cases, **fields}
    write_json(directory / "dataset.json", json_data)
    for case in range(cases):
        data, seg = make_small_case(case, len(json_data["channel_names"]), shape)
        files = {f"imagesTr/toy_{case}_{channel:04d}": array.astype(np.int16) for channel, array in enumerate(data)}
        for stem, array in (files | {f"labelsTr/toy_{case}": seg[0].astype(np.uint8)}).items():
            image = sitk.GetImageFromArray(array.squeeze())
            image.SetSpacing((0.7 + case / 10, 0.7 + case / 10, 1.5 + case)[: image.GetDimension()])
            (directory / stem).parent.mkdir(exist_ok=True)
            sitk.WriteImage(reorient_image(image, orientation), directory / f"{stem}{ending}")
    return directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_json(file, change):
    json_data = read_json(file)
    change(json_data)
    write_json(file, json_data)


def rewrite_images(directory, pattern, change):
    """Apply ``change``, which returns a new image or modifies its argument, to the files that match ``pattern``."""
    for file in directory.glob(pattern):
        image = sitk.ReadImage(file)
        sitk.WriteImage(change(image) or image, file)


def delete_records(directory):
    """Leave a preprocessed dataset as nnU-Net's own commands write it."""
    for metadata_directory in list(directory.rglob(".nnunet-ext")):
        shutil.rmtree(metadata_directory)
