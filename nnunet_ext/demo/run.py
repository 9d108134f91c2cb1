"""The complete workflow, from conversion to prediction, on phantoms in a separate directory."""

import logging
import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from statistics import mean
from typing import get_args

import SimpleITK as sitk

from nnunet_ext.demo.phantoms import generate_phantom
from nnunet_ext.evaluation.metrics.overlap import compute_dice
from nnunet_ext.imaging.overlay import overlay_png
from nnunet_ext.imaging.reading import read_image, read_mask, write_image
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_path
from nnunet_ext.utils.paths import RootVariable

STEPS = 200
TRAINING_SEEDS, TEST_SEEDS = range(20), range(1000, 1004)
EXPECTED_DICE = {"liver": 0.9, "tumour": 0.7}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """The outcome of ``run_demo``.

    Attributes:
        dice: The mean Dice score of each structure over the test phantoms. As in LiTS, the liver includes its tumors.
        overlay_path: A PNG of the first test phantom with its reference and predicted masks.
    """

    dice: dict[str, float]
    overlay_path: Path


def run_demo(output_directory: StrPath, steps: int = STEPS) -> DemoResult:
    """Convert, preprocess, train and predict on synthetic CT scans, on the CPU.

    Args:
        output_directory: A new or empty directory, which receives all data, models and logs.
        steps: The number of training steps.

    Returns:
        The Dice scores on the test phantoms, and the path of an overlay.

    Raises:
        UserError: ``output_directory`` is a file or is not empty, or one of the four commands failed.
    """
    directory = expand_path(output_directory).resolve()
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(
            f"output_directory (-o) must be a new or empty directory, got {directory}. The demo overwrites nothing."
        )
    logger.info("Writing %d synthetic CT scans to %s", len(TRAINING_SEEDS) + len(TEST_SEEDS), directory)
    for seed in TRAINING_SEEDS:
        for prefix, image in zip(("volume", "segmentation"), generate_phantom(seed, coarse=True), strict=True):
            write_image(image, directory / "LiTS" / "Training Batch 1" / f"{prefix}-{seed}.nii")
    for seed in TEST_SEEDS:
        scan, reference = generate_phantom(seed)
        write_image(scan, directory / "new_scans" / f"phantom_{seed}_0000.nii.gz")
        write_image(reference, directory / "truth" / f"phantom_{seed}.nii.gz")

    trainer = f"nnUNetTrainerTGUNet_Muon_NoMirroring_{steps}steps_seed0"
    for command in (
        "nnunet-ext convert lits LiTS",
        "nnunet-ext preprocess -d 3 -c 3d_fullres -p small --width 8",
        f"nnUNetv2_train 3 3d_fullres 0 -p small -tr {trainer} -device cpu",
        f"nnunet-ext predict -i new_scans -o masks -d 3 -c 3d_fullres -p small -tr {trainer} -device cpu",
    ):
        _run_command(command, directory)
    return _evaluate_masks(directory)


def _run_command(command: str, directory: Path) -> None:
    """Run ``command`` in ``directory`` through its entry point, since this Python's scripts may not be on the PATH."""
    program, *arguments = shlex.split(command)
    entry = entry_points(group="console_scripts")[program]
    launcher_code = f"import sys, {entry.module}; sys.exit({entry.module}.{entry.attr}())"
    environment = {name: value for name, value in os.environ.items() if not name.lower().startswith("nnunet_")}
    environment |= {name: value for name, value in os.environ.items() if name.startswith("NNUNET_EXT_")}
    environment |= {root: str(directory / root) for root in get_args(RootVariable)} | {"nnUNet_def_n_proc": "1"}
    log_path, start_time = directory / f"{program}.log", time.monotonic()
    logger.info("$ %s", command)
    argv = [sys.executable, "-W", "ignore", "-c", launcher_code, *arguments]
    stderr = None if sys.stderr.isatty() and program == "nnUNetv2_train" else subprocess.STDOUT  # for the progress bar
    with (
        log_path.open("ab") as file,
        subprocess.Popen(argv, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        for output in process.stdout or ():
            file.write(output)
            if progress := re.search(rb"Step \d+ of [ -~]*", output):
                logger.info("  %s", progress[0].decode().strip())
    if process.returncode:
        tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-3:])
        raise UserError(f"{program} exited with status {process.returncode}. Its log is {log_path}, and ends:\n{tail}")
    logger.info("  done in %.0f s", time.monotonic() - start_time)


def _evaluate_masks(directory: Path) -> DemoResult:
    names = [f"phantom_{seed}" for seed in TEST_SEEDS]
    pairs = [[read_mask(directory / source / f"{name}.nii.gz") for source in ("truth", "masks")] for name in names]
    labels = {"liver": 1, "tumour": 2}
    scores = {
        structure: mean(compute_dice(*(sitk.GetArrayViewFromImage(mask) >= label for mask in pair)) for pair in pairs)
        for structure, label in labels.items()
    }
    scan, path = read_image(directory / "new_scans" / f"{names[0]}_0000.nii.gz"), directory / "synthetic_phantom.png"
    path.write_bytes(overlay_png(scan, truth=pairs[0][0], prediction=pairs[0][1], labels=labels))
    return DemoResult(scores, path)
