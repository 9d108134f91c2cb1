"""The time of measuring a scan beside SimpleITK, of its report, and of a ``predict`` call with nothing to do.

python measurements/reports.py measure    # patient 17
python measurements/reports.py rerun      # 1,000 small cases; about three minutes to predict them first
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from inputs import load_liver_case
from measure import run_command

import nnunet_ext
from nnunet_ext.imaging.reading import write_image

LABELS = {"background": 0, "liver": 1, "tumor": 2}
CASE_COUNT = 1000


def print_time(title: str, function: Callable[[], object]) -> None:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    print(f"{title}: {statistics.median(seconds):.2f} s (median of 3; first {seconds[0]:.2f} s)", flush=True)


def measure_with_simpleitk(scan: sitk.Image, mask: sitk.Image) -> list[float]:
    """Compute the sizes, intensities and centroids, and each lesion's Feret diameter on each of its axial slices."""
    sitk.LabelIntensityStatisticsImageFilter().Execute(mask, scan)
    lesions, measured = sitk.ConnectedComponent(mask == 2, True), sitk.LabelIntensityStatisticsImageFilter()
    measured.Execute(lesions, scan)
    long_axes, shapes = [], sitk.LabelShapeStatisticsImageFilter()
    shapes.ComputeFeretDiameterOn()
    shapes.ComputePerimeterOff()
    for value in measured.GetLabels():
        box = measured.GetBoundingBox(value)
        crop = sitk.RegionOfInterest(lesions, box[3:], box[:3]) == value
        diameters = []
        for index in range(crop.GetDepth()):
            shapes.Execute(crop[:, :, index])
            diameters.append(shapes.GetFeretDiameter(1))
        long_axes.append(round(max(diameters), 1))
    return long_axes


def time_measuring(directory: Path) -> None:
    scan, mask = load_liver_case()
    print_time("nnunet_ext.measure, in memory", lambda: nnunet_ext.measure(scan, mask, LABELS))
    print_time("SimpleITK, without the short axes", lambda: measure_with_simpleitk(scan, mask))
    lesions, long_axes = nnunet_ext.measure(scan, mask, LABELS).lesions, measure_with_simpleitk(scan, mask)
    print("Long axes:", [row["long_axis_mm"] for row in lesions], "SimpleITK, between pixel centers:", long_axes)
    paths = [directory / name for name in ("scan.nii.gz", "mask.nii.gz")]
    for image, path in zip((scan, mask), paths, strict=True):
        write_image(image, path)
    argv = ["nnunet-ext", "measure", "-i", paths[0], "-m", paths[1], "-o", directory / "out"]
    print_time("nnunet-ext measure, with start-up, reading, overlay and page", lambda: run_command(argv))
    print(f"Page: {(directory / 'out' / 'pages' / 'scan.html').stat().st_size / 1e6:.1f} MB")


def time_rerun(directory: Path) -> None:
    """The time depends on the number of cases and lesions, and not on the size of the scans, which are not read."""
    from predict_small_model import build_planned_network, create_small_plans, write_model

    plans = create_small_plans(1)
    plans["configurations"]["3d_fullres"] |= {"patch_size": [8, 8, 8], "spacing": [1, 1, 1]}
    if not (directory / "model").exists():
        write_model(directory / "model", plans, build_planned_network(plans, 3), 3)
        for index in range(CASE_COUNT):
            array = np.random.default_rng(index).normal(50, 100, (8, 8, 8)).astype(np.int16)
            write_image(sitk.GetImageFromArray(array), directory / "scans" / f"{index}.nii.gz")
    model, settings = nnunet_ext.load_model(directory / "model"), nnunet_ext.Settings(check_hounsfield=False)

    def run_predict() -> None:
        assert len(nnunet_ext.predict(directory / "scans", directory / "out", model, settings).masks) == CASE_COUNT

    run_predict()
    print_time(f"predict on {CASE_COUNT} unchanged cases, with the model loaded, including the summaries", run_predict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("measure", "rerun"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and reuse its predictions")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        {"measure": time_measuring, "rerun": time_rerun}[arguments.step](arguments.keep or Path(temp_directory))
