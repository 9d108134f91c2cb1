"""Small masks and directories of them."""

import csv
import json

import numpy as np
import SimpleITK as sitk

from nnunet_ext.cli import main

SHAPE = (12, 14, 16)


def create_box(start, size, shape=SHAPE, value=1):
    array = np.zeros(shape, np.uint8)
    array[tuple(slice(low, low + length) for low, length in zip(start, size, strict=True))] = value
    return array


def create_image(array, spacing=(0.5, 1.0, 2.0)):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing[: array.ndim])
    image.SetOrigin((3.0, -7.0, 11.0)[: array.ndim])
    return image


def write_masks(directory, masks, extension=".nii.gz"):
    """``masks`` maps each case to an array or an image."""
    directory.mkdir(parents=True, exist_ok=True)
    for case, mask in masks.items():
        sitk.WriteImage(
            create_image(mask) if isinstance(mask, np.ndarray) else mask, directory / f"written{extension.lower()}"
        )
        (directory / f"written{extension.lower()}").rename(directory / f"{case}{extension}")
    return directory


def write_shifted_cohort(directory, shift, cases=8):
    """Write boxes of increasing length, shifted along that axis: case n has Dice 1 - shift / (4 + n)."""
    return write_masks(directory, {f"case_{n}": create_box((2, 2, 1 + shift), (4, 4, 4 + n)) for n in range(cases)})


def read_results(output):
    with (output / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return json.loads((output / "summary.json").read_text()), list(csv.DictReader(file))


def run_evaluate(output, *arguments):
    """Return the summary and the rows of metrics.csv."""
    assert main(["evaluate", *map(str, arguments), "-o", str(output), "-np", "1"]) == 0
    return read_results(output)
