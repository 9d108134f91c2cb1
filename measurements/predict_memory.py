"""The time and peak memory of ``nnunet-ext predict`` on very large inputs, with the liver plan's tiles and spacing.

    python measurements/predict_memory.py ensemble WORK [--device cpu]   # one and two tiny models on 1,500 slices
    python measurements/predict_memory.py classes WORK --device cuda     # 117 classes, compared with streaming

Further flags go to the commands.

The scan is a liver CT, repeated along the body. The weights are random, and the networks' finest skip connections are
zeroed so that the masks are patches and not noise. They are still far more fragmented than those of a trained model.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from inputs import load_liver_case
from measure import print_machine, run_command
from predict import print_rows, time_row
from predict_small_model import build_planned_network, create_small_plans, write_model

from nnunet_ext.imaging.reading import write_image
from nnunet_ext.trainers.reference_plans import create_liver_plans


def write_long_scan(source: Path | None, path: Path, slice_count: int, spacing: tuple[float, ...]) -> None:
    array = sitk.GetArrayFromImage(sitk.ReadImage(source) if source else load_liver_case()[0])
    image = sitk.GetImageFromArray(np.resize(array, (slice_count, *array.shape[1:])))
    image.SetSpacing(spacing)
    write_image(image, path)


@torch.no_grad()
def coarsen_output(network: torch.nn.Module) -> torch.nn.Module:
    """Make the last three decoder stages repeat their coarse input. That changes the values, and not the cost."""
    for upsampler, stage in list(zip(network.decoder.transpconvs, network.decoder.stages, strict=True))[-3:]:
        upsampler.weight[:] = upsampler.weight[..., :1, :1, :1].clone()
        stage.convs[0].conv.weight[:, upsampler.out_channels :] = 0
    return network


def measure_ensemble(work: Path, scan: Path | None, device: str, flags: list[str]) -> None:
    write_long_scan(scan, work / "scans" / "long.nii.gz", 1500, (0.8, 0.8, 1))
    plans, models = create_small_plans(kernel_size=1), [work / "first", work / "second"]
    for seed, model in enumerate(models):
        write_model(model, plans, coarsen_output(build_planned_network(plans, 3, seed)), 3)
    for model_count in (1, 2):
        shutil.rmtree(work / "out", ignore_errors=True)
        argv = ["nnunet-ext", "predict", "-i", work / "scans", "-o", work / "out", "-device", device]
        usage = run_command([*argv, *flags, "-m", *models[:model_count]])
        print(f"{model_count} model(s): {usage.seconds:.1f} s, {usage.peak_bytes / 1e9:.2f} GB", flush=True)


def measure_classes(work: Path, scan: Path | None, device: str, flags: list[str]) -> None:
    """The scan has 512 x 512 x 380 voxels, and the plans TotalSegmentator's spacing of 1.5 mm."""
    write_long_scan(scan, work / "scans" / "body_0000.nii.gz", 380, (0.98, 0.98, 3))
    plans = create_liver_plans()
    plans["configurations"]["3d_fullres"]["spacing"] = [1.5] * 3
    write_model(work / "model", plans, coarsen_output(build_planned_network(plans, 118)), 118)
    for row in ("streaming", "default"):
        time_row(row, work / "model", work / "scans", work, device, flags)
    print_rows(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=("ensemble", "classes"))
    parser.add_argument("work", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--scan", type=Path, help="a CT of 512 x 512 pixels; default: patient 17 of 3D-IRCADb")
    arguments, flags = parser.parse_known_args()
    print_machine()
    measure_row = measure_ensemble if arguments.row == "ensemble" else measure_classes
    measure_row(arguments.work, arguments.scan, arguments.device, flags)


if __name__ == "__main__":
    main()
