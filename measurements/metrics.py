"""Time all metrics of nnunet-ext against MONAI's Dice and surface distances, on 3D-IRCADb's patient 17.

python measurements/metrics.py [--cases N...]

The predictions are made from the true mask, by bending it smoothly and adding stray islands. Each implementation runs
in a separate process, on masks already in memory and in the form that it takes; the time is the best of three, and the
memory is the growth of the process's peak (Linux and macOS).
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from measure import print_machine, run_command

PROGRAM = str(Path(sysconfig.get_path("scripts")) / "nnunet-ext")
PREDICTIONS = {"close": (1.5, 0), "close with islands": (1.5, 12), "poor": (8.0, 40)}  # bending in mm, islands


def write_masks(directory: Path) -> list[float]:
    import SimpleITK as sitk
    from inputs import load_liver_case

    _, reference = load_liver_case()
    generator, masks = np.random.default_rng(0), {"reference": sitk.GetArrayFromImage(reference)}
    for name, (bending, islands) in PREDICTIONS.items():
        field = sitk.GetImageFromArray(generator.normal(0, bending, (10, 20, 20, 3)), isVector=True)
        field.SetOrigin(reference.GetOrigin())
        field.SetDirection(reference.GetDirection())
        field.SetSpacing((21, 21, 22))
        bent = sitk.Resample(reference, sitk.DisplacementFieldTransform(field), sitk.sitkNearestNeighbor)
        mask = masks[name] = sitk.GetArrayFromImage(bent)
        for z, y, x in generator.integers((0, 100, 50), (115, 400, 450), (islands, 3)):
            mask[z : z + 3, y : y + 7, x : x + 7] = generator.integers(1, 3)
    for name, mask in masks.items():
        np.save(directory / f"{name}.npy", mask)
        image = sitk.GetImageFromArray(mask)
        image.CopyInformation(reference)
        sitk.WriteImage(image, directory / f"{name}.nii.gz")
    return list(reference.GetSpacing()[::-1])


def prepare_plugin(reference: np.ndarray, prediction: np.ndarray, spacing: list[float]) -> Callable[[], float]:
    from nnunet_ext.evaluation.scoring import score_case

    return lambda: score_case(reference, prediction, spacing)["1"]["dice"]


def prepare_monai(
    reference: np.ndarray, prediction: np.ndarray, spacing: list[float], all_metrics: bool = True
) -> Callable[[], float]:
    """Dice and ASSD; with ``all_metrics`` also HD95 and surface Dice, for which MONAI recomputes the distances."""
    import torch

    from nnunet_ext.architectures.reference_networks import import_monai

    metrics = import_monai().metrics

    pair = [torch.from_numpy(mask == np.uint8([1, 2]).reshape(2, 1, 1, 1))[None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": spacing}

    def score() -> float:
        metrics.compute_average_surface_distance(*pair, symmetric=True, **options)
        if all_metrics:
            metrics.compute_hausdorff_distance(*pair, percentile=95, **options)
            metrics.compute_surface_dice(*pair, [2.0, 2.0], **options)
        return metrics.compute_dice(*pair)[0, 0].item()

    return score


def time_implementation(
    side: Callable, directory: Path, name: str, spacing: list[float], repeats: int
) -> tuple[float, int, float]:
    masks = np.load(directory / "reference.npy"), np.load(directory / f"{name}.npy")
    score, seconds = side(*masks, spacing), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(repeats):
        start = time.perf_counter()
        dice = score()
        seconds.append(time.perf_counter() - start)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return min(seconds), growth >> (20 if sys.platform == "darwin" else 10), dice


def run_in_subprocess(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, nargs="*", default=[4, 16, 64], help="sizes for the whole command")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        spacing = run_in_subprocess(write_masks, directory)
        print(
            "| Prediction | Dice | MONAI | MONAI, Dice and ASSD only | nnunet-ext | Ratios |\n|---|---|---|---|---|---|"
        )
        for name in PREDICTIONS:
            sides = prepare_monai, partial(prepare_monai, all_metrics=False), prepare_plugin
            results = [
                run_in_subprocess(time_implementation, side, directory, name, spacing, arguments.repeats)
                for side in sides
            ]
            plugin_seconds, _, dice = results[-1]
            assert abs(results[0][2] - dice) < 1e-5, "the two sides disagree on Dice"
            costs = " | ".join(f"{seconds:.2f} s, {mebibytes} MiB" for seconds, mebibytes, _ in results)
            ratios = ", ".join(f"{seconds / plugin_seconds:.1f}x" for seconds, _, _ in results[:2])
            print(f"| {name} | {dice:.3f} | {costs} | {ratios} |", flush=True)
        for cases in arguments.cases:
            directories = [directory / f"{cases}" / name for name in ("reference", "close with islands")]
            for copies in directories:
                copies.mkdir(parents=True)
                for case in range(cases):
                    shutil.copyfile(directory / f"{copies.name}.nii.gz", copies / f"{case}.nii.gz")
            cost = run_command(
                [PROGRAM, "evaluate", *map(str, directories), "-o", str(directory / "out")], dict(os.environ)
            )
            print(f"evaluate, {cases} cases: {cost.seconds:.1f} s, {cost.peak_bytes >> 20} MiB", flush=True)


if __name__ == "__main__":
    main()
