"""``nnunet-ext preprocess`` compared with nnU-Net's commands: time, peak memory, disk size and equal results.

python measurements/preprocess.py liver [--copies N]   # fingerprint and 3d_fullres of one scan under the liver plans
python measurements/preprocess.py hippocampus          # fingerprint, plans, 2d and 3d_fullres
python measurements/preprocess.py rerun [--copies N]   # the checks on N unchanged small cases (default: 1000)
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import blosc2
import numpy as np
import SimpleITK as sitk
from inputs import find_real_data, load_liver_case
from measure import print_machine, run_command

from nnunet_ext.datasets.preprocessed_data import PreprocessedData
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.imaging.reading import write_image
from nnunet_ext.trainers.reference_plans import LIVER_DATASET, create_liver_plans
from nnunet_ext.utils.files import write_json

LIVER = "Dataset003_Liver"
PREPROCESS_LIVER = ["nnunet-ext", "preprocess", "-d", "3", "-c", "3d_fullres"]


def get_environment(root: Path, program: str) -> dict[str, Path]:
    names = {"nnUNet_raw": "raw", "nnUNet_preprocessed": program, "nnUNet_results": "results"}
    return {variable: root / name for variable, name in (names | {"NNUNET_EXT_CACHE": "cache"}).items()}


def write_liver_dataset(root: Path, scan: sitk.Image, mask: sitk.Image, copy_count: int) -> None:
    for index in range(copy_count):
        write_image(scan, root / "raw" / LIVER / "imagesTr" / f"liver_{index}_0000.nii.gz")
        write_image(mask, root / "raw" / LIVER / "labelsTr" / f"liver_{index}.nii.gz")
    reader = {"overwrite_image_reader_writer": create_liver_plans()["image_reader_writer"]}
    for name in ("raw", "upstream", "plugin"):
        write_json(root / name / LIVER / "dataset.json", LIVER_DATASET | reader | {"numTraining": copy_count})
    for name in ("upstream", "plugin"):
        write_json(root / name / LIVER / "nnUNetPlans.json", create_liver_plans())


def compare_programs(root: Path, commands: dict[str, list[list[str]]]) -> None:
    totals = {}
    for program, argvs in commands.items():
        usages = [run_command(argv, get_environment(root, program)) for argv in argvs]
        totals[program] = sum(usage.seconds for usage in usages), max(usage.peak_bytes for usage in usages)
        size = sum(file.stat().st_size for file in (root / program).rglob("*.b2nd"))
        seconds = " + ".join(f"{usage.seconds:.1f}" for usage in usages)
        print(f"{program}: {seconds} s, {totals[program][1] / 1e9:.2f} GB of memory, {size / 1e6:.0f} MB on disk")
    time_ratio, memory_ratio = np.divide(totals["plugin"], totals["upstream"])
    print(f"{1 / time_ratio:.1f}x as fast, in {memory_ratio:.2f}x the memory")
    max_error, label_count = 0.0, 0
    for file in (root / "upstream").glob("*/*/*.b2nd"):
        expected, actual = (blosc2.open(root / name / file.relative_to(root / "upstream"), "r")[:] for name in commands)
        if file.stem.endswith("_seg"):
            label_count += np.count_nonzero(expected != actual)
        else:
            max_error = max(max_error, np.abs(expected - actual).max())
    print(f"maximum error of a voxel: {max_error:.1e}; differing labels: {label_count}")


def measure_liver(root: Path, copy_count: int = 1) -> None:
    write_liver_dataset(root, *load_liver_case(), copy_count)
    options = ["-d", "3", "-np", str(min(copy_count, os.cpu_count()))]
    upstream = [["nnUNetv2_extract_fingerprint", *options], ["nnUNetv2_preprocess", *options, "-c", "3d_fullres"]]
    compare_programs(root, {"upstream": upstream, "plugin": [PREPROCESS_LIVER]})


def measure_hippocampus(root: Path) -> None:
    name, core_count = "Dataset004_Hippocampus", str(os.cpu_count())
    shutil.copytree(find_real_data(name), root / "raw" / name, copy_function=shutil.copyfile)
    upstream = ["nnUNetv2_plan_and_preprocess", "-d", "4", "-np", core_count, "-npfp", core_count]
    compare_programs(root, {"upstream": [upstream], "plugin": [["nnunet-ext", "preprocess", "-d", "4"]]})


def measure_rerun(root: Path, copy_count: int = 1000) -> None:
    """A cached check reads no voxel, so its time does not depend on the size of the scans."""
    image = sitk.GetImageFromArray(np.ones((4, 4, 4), np.uint8))
    write_liver_dataset(root, image, image, copy_count)
    environment = get_environment(root, "plugin")
    for name in ("first run", "rerun"):
        print(f"preprocess, {name}: {run_command(PREPROCESS_LIVER, environment).seconds:.2f} s")
    os.environ["NNUNET_EXT_CACHE"] = str(environment["NNUNET_EXT_CACHE"])
    start, data = time.perf_counter(), PreprocessedData(root / "plugin" / LIVER, create_liver_plans(), "3d_fullres")
    assert data.is_current(RawDatasetIndex(root / "raw" / LIVER))
    print(f"check of {copy_count} cases at the start of a training: {time.perf_counter() - start:.2f} s")


def main() -> None:
    workloads = {"liver": measure_liver, "hippocampus": measure_hippocampus, "rerun": measure_rerun}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--copies", type=int, nargs=1, default=[], help="the number of cases for liver and rerun")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as root:
        workloads[arguments.workload](Path(root), *arguments.copies)


if __name__ == "__main__":
    main()
