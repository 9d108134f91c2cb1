"""Times ``nnunet-ext predict`` and both of nnU-Net 2.9's predictors as whole commands, and compares their masks.

    python measurements/predict.py MODEL SCANS WORK [--device cuda] [--copies 20] [--rows ROW...] [-- FLAGS FOR ALL]

MODEL is a results directory, all of whose folds run unless the flags include -f. Results are kept in WORK, so that the
rows of a long comparison can run one at a time. predict_liver_model.py makes a model and scans for the liver plan.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measure import print_machine, run_command

from nnunet_ext.utils.files import read_json, write_json

UPSTREAM_ROWS = {"classic": ["nnUNetv2_predict"], "streaming": ["nnUNetv2_predict_streaming"]}
COMMAND = ["nnunet-ext", "predict"]
ROWS = UPSTREAM_ROWS | {"default": COMMAND, "float32": COMMAND, "fast": [*COMMAND, "--fast"]}
DEFAULT_ROWS = ("classic", "streaming", "default")
_GPU_MEMORY_QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "-lms=100"]


def compare_masks(directory: Path, reference: Path) -> str:
    """Describe the fraction of either mask's foreground that has equal labels: pooled, and for the worst case."""
    counts = []
    for path in sorted(reference.glob("*.nii.gz")):
        actual, expected = (sitk.GetArrayFromImage(sitk.ReadImage(each / path.name)) for each in (directory, reference))
        counts.append([np.count_nonzero(actual != expected), max(np.count_nonzero(actual | expected), 1)])
    differing, foreground = np.array(counts).T
    pooled, worst = 1 - differing.sum() / foreground.sum(), 1 - (differing / foreground).max()
    return f"{pooled:.4%} of {foreground.sum():,} foreground voxels equal (worst case {worst:.4%})"


def time_row(row: str, model: Path, scans: Path, work: Path, device: str, flags: Sequence[str]) -> None:
    """Run one command into ``work / row``, and save its usage. GPU memory includes that of other processes."""
    shutil.rmtree(work / row, ignore_errors=True)
    results = work / "results" / "Dataset001_Timed"
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir(parents=True)
    (results / "Trainer__Plans__config").symlink_to(model.resolve())
    folds = sorted(path.name.removeprefix("fold_") for path in model.glob("fold_*"))
    argv = [*ROWS[row], "-i", scans, "-o", work / row, "-d", 1, "-tr", "Trainer", "-p", "Plans", "-c", "config"]
    argv += ["-device", device, "--disable_progress_bar", *flags, *([] if "-f" in flags else ["-f", *folds])]
    with ExitStack() as exit_stack:
        log = exit_stack.enter_context(tempfile.TemporaryFile("w+"))
        if device == "cuda":
            exit_stack.callback(exit_stack.enter_context(subprocess.Popen(_GPU_MEMORY_QUERY, stdout=log)).terminate)
        usage = run_command(argv, {"nnUNet_results": results.parent, "NNUNET_EXT_FLOAT32": int(row == "float32")})
        log.seek(0)
        gpu_bytes = max((int(line) for line in log if line.strip().isdecimal()), default=0) * 2**20
    result = {"seconds": usage.seconds, "bytes": usage.peak_bytes, "gpu_bytes": gpu_bytes, "flags": list(flags)}
    write_json(work / f"{row}.json", result)


def print_rows(work: Path) -> None:
    usages = {row: read_json(work / f"{row}.json") for row in ROWS if (work / f"{row}.json").exists()}
    upstream = [row for row in UPSTREAM_ROWS if row in usages]
    for row, usage in usages.items():
        line = f"{row:10}{' '.join(usage['flags']):28}{usage['seconds']:8.1f} s{usage['bytes'] / 1e9:6.2f} GB"
        print(line + (f"{usage['gpu_bytes'] / 1e9:6.2f} GB on the GPU" if usage["gpu_bytes"] else ""))
        for other in [] if row in upstream else upstream:
            ratio = usages[other]["seconds"] / usage["seconds"]
            print(f"{ratio:8.2f}x as fast as {other}; {compare_masks(work / row, work / other)}")


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "scans", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--copies", type=int, default=1, help="of each scan, under other names")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=DEFAULT_ROWS)
    arguments, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    print_machine()
    shutil.rmtree(scans := arguments.work / "scans", ignore_errors=True)
    scans.mkdir(parents=True)
    for path in arguments.scans.iterdir():
        for index in range(arguments.copies):
            shutil.copyfile(path, scans / f"copy{index}_{path.name}")
    for row in arguments.rows:
        time_row(row, arguments.model, scans, arguments.work, arguments.device, flags)
    print_rows(arguments.work)


if __name__ == "__main__":
    main()
