"""Compare the converters with typical SimpleITK scripts for the same downloads, on the same number of threads.

python measurements/converters.py [--copies N]

It needs real data. The baseline scripts validate nothing, repair nothing and write no folds.
"""

import argparse
import logging
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import SimpleITK as sitk
from inputs import PATIENT, find_real_data, load_liver_case

from nnunet_ext.dataset_conversion.figshare import convert_figshare
from nnunet_ext.dataset_conversion.ircadb import convert_ircadb
from nnunet_ext.dataset_conversion.lits import convert_lits
from nnunet_ext.dataset_conversion.luna16 import convert_luna16
from nnunet_ext.utils.parallel import resolve_thread_count


def convert_volume_baseline(path: Path, output: Path) -> None:
    sitk.WriteImage(sitk.ReadImage(path), output / f"{path.stem}.nii.gz")


def convert_luna16_baseline(path: Path, output: Path) -> None:
    scan = sitk.ReadImage(path)
    mask = sitk.Image(scan.GetSize(), sitk.sitkUInt8)
    mask.CopyInformation(scan)
    sitk.WriteImage(scan, output / f"{path.stem}_0000.nii.gz")
    sitk.WriteImage(mask, output / f"{path.stem}.nii.gz")


def convert_ircadb_baseline(patient: Path, output: Path) -> None:
    def read_stack(directory: Path) -> sitk.Image:
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))

    with tempfile.TemporaryDirectory() as directory:
        for archive in patient.glob("*.zip"):
            shutil.unpack_archive(archive, directory)
        mask = read_stack(Path(directory, "MASKS_DICOM", "liver")) > 0
        for tumor in Path(directory).glob("MASKS_DICOM/livertumor*"):
            mask = sitk.Maximum(mask, (read_stack(tumor) > 0) * 2)
        sitk.WriteImage(read_stack(Path(directory, "PATIENT_DICOM")), output / f"{patient.name}_0000.nii.gz")
        sitk.WriteImage(mask, output / f"{patient.name}.nii.gz")


def convert_figshare_baseline(path: Path, output: Path) -> None:
    with h5py.File(path) as file:
        for name in ("image", "tumorMask"):
            sitk.WriteImage(sitk.GetImageFromArray(file["cjdata"][name][()].T), output / f"{path.stem}{name}.nii.gz")


def write_downloads(root: Path, copies: int) -> None:
    """Write copies of patient 17 in the layouts of three datasets."""
    scan, mask = load_liver_case()
    for directory in ("lits", "luna16"):
        (root / directory).mkdir()
    for copy in range(1, copies + 1):
        shutil.copytree(find_real_data(PATIENT), root / "ircadb" / f"3Dircadb1.{copy}")
        sitk.WriteImage(scan, root / "lits" / f"volume-{copy}.nii")
        sitk.WriteImage(mask, root / "lits" / f"segmentation-{copy}.nii")
        sitk.WriteImage(scan, root / "luna16" / f"1.{copy}.mhd")
    (root / "luna16" / "annotations.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm\n1.1,99,99,99,9\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=4)
    arguments = parser.parse_args()
    logging.disable()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        os.environ.update(dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(root / "raw")))
        write_downloads(root, arguments.copies)
        print(f"{resolve_thread_count()} threads")
        for source, pattern, convert_baseline, convert in (
            (root / "lits", "*.nii", convert_volume_baseline, convert_lits),
            (root / "ircadb", "*", convert_ircadb_baseline, convert_ircadb),
            (root / "luna16", "*.mhd", convert_luna16_baseline, convert_luna16),
            (find_real_data("figshare"), "[0-9]*.mat", convert_figshare_baseline, convert_figshare),
        ):
            files, output = sorted(source.glob(pattern)), Path(tempfile.mkdtemp(dir=root))
            start = time.perf_counter()
            with ThreadPoolExecutor(resolve_thread_count()) as pool:
                list(pool.map(convert_baseline, files, [output] * len(files)))
            middle = time.perf_counter()
            dataset = convert([source])
            baseline_seconds, seconds = middle - start, time.perf_counter() - middle
            sizes = [sum(file.stat().st_size for file in parent.rglob("*.gz")) / 1e6 for parent in (output, dataset)]
            print(
                f"{source.name:9} baseline {baseline_seconds:5.2f} s, {sizes[0]:.0f} MB; "
                f"nnunet-ext {seconds:5.2f} s, {sizes[1]:.0f} MB; {baseline_seconds / seconds:.1f}x"
            )


if __name__ == "__main__":
    main()
