"""Compare reading and writing a scan with the SimpleITK calls that nnU-Net makes.

python measurements/image_io.py
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import SimpleITK as sitk
from inputs import PATIENT, find_real_data

from nnunet_ext.imaging.reading import read_image, write_image


def measure_best_seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    archive = find_real_data(PATIENT) / "PATIENT_DICOM.zip"
    scan = read_image(archive)
    print(f"{' x '.join(map(str, scan.GetSize()))} voxels, best of {arguments.repeats}")

    def compare_times(task: str, upstream: Callable[[], object], plugin: Callable[[], object]) -> None:
        baseline, seconds = (measure_best_seconds(function, arguments.repeats) for function in (upstream, plugin))
        print(f"{task:20} SimpleITK {baseline:6.3f} s   nnunet-ext {seconds:6.3f} s   {baseline / seconds:4.1f}x")

    def compare_files(name: str, image: sitk.Image, directory: str) -> None:
        upstream, plugin = Path(directory, "upstream.nii.gz"), Path(directory, "plugin.nii.gz")
        compare_times(
            f"write {name}", lambda: sitk.WriteImage(image, str(upstream), True), lambda: write_image(image, plugin)
        )
        sizes = [path.stat().st_size / 1e6 for path in (upstream, plugin)]
        print(f"{'':20} SimpleITK {sizes[0]:6.2f} MB  nnunet-ext {sizes[1]:6.2f} MB")
        compare_times(f"read {name}", lambda: sitk.ReadImage(str(upstream)), lambda: read_image(upstream))

    with tempfile.TemporaryDirectory() as directory:
        shutil.unpack_archive(archive, directory)
        series = Path(directory, "PATIENT_DICOM")
        compare_times(
            "read DICOM",
            lambda: sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series))),
            lambda: read_image(series),
        )
        compare_files("scan.nii.gz", scan, directory)
        compare_files("mask.nii.gz", sitk.Median(scan > 200), directory)


if __name__ == "__main__":
    main()
