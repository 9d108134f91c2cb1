"""nnU-Net's experiment planner, run in a subprocess on temporary directories.

That isolates its writes and its output, and lets it import torch while the fingerprint is extracted.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json

DEFAULT_PLANS = "nnUNetPlans"
_RESULT_FILE, _UNKNOWN_PLANNER_STATUS = "result.json", 3


def run_upstream_planner(
    dataset_name: str,
    dataset_json: Mapping[str, Any],
    reader: str,
    get_fingerprint: Callable[[], dict[str, Any]],
    planner: str | None = None,
    spacing: Sequence[float] | None = None,
    gigabytes: float | None = None,
) -> dict[str, Any]:
    """Return the plans that ``nnUNetv2_plan_experiment`` writes. ``get_fingerprint`` is called while it starts."""
    with tempfile.TemporaryDirectory() as root:
        roots = {name: str(Path(root, name)) for name in ("nnUNet_raw", "nnUNet_preprocessed")}
        raw_directory, output_directory = (Path(directory, dataset_name) for directory in roots.values())
        # With a reader and a list of cases, the planner opens no image and starts no pool.
        overrides = {"overwrite_image_reader_writer": reader, "dataset": {"any": {"images": [""], "label": ""}}}
        write_json(raw_directory / "dataset.json", {**dataset_json, **overrides})
        with subprocess.Popen(
            [sys.executable, "-m", __name__, dataset_name],
            env=os.environ | roots | {"nnUNet_n_proc_DA": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process:
            try:
                write_json(output_directory / "dataset_fingerprint.json", fingerprint := get_fingerprint())
                if spacing is not None:  # The planner needs a spacing across the slices even in 2D.
                    slice_spacing = statistics.median(case[0] for case in fingerprint["spacings"])
                    spacing = [float(step) for step in (slice_spacing, *spacing)[-3:]]
                options = {"overwrite_target_spacing": spacing, "gpu_memory_target_in_gb": gigabytes}
                request = [planner, {key: value for key, value in options.items() if value}]
                _, error_output = process.communicate(json.dumps(request).encode())
            finally:
                process.kill()
        if process.returncode == _UNKNOWN_PLANNER_STATUS:
            raise UserError(f"nnU-Net has no planner {planner}. Give -pl one such as nnUNetPlannerResEncM.")
        if process.returncode:
            reason = error_output.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"nnU-Net's planner failed on {dataset_name} ({reason}). Check the spacing in the images' headers."
            )
        return read_json(output_directory / _RESULT_FILE)


def _plan_experiment(dataset_name: str) -> None:
    import torch
    from nnunetv2 import experiment_planning
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

    name, options = json.load(sys.stdin)  # The request arrives once the fingerprint is written.
    planner = ExperimentPlanner
    if name:
        planner = recursive_find_python_class(experiment_planning.__path__[0], name, experiment_planning.__name__)
        if not (isinstance(planner, type) and issubclass(planner, ExperimentPlanner)):
            sys.exit(_UNKNOWN_PLANNER_STATUS)
    with torch.device("meta"):  # The planner builds many networks only to measure them, so they need no weights.
        plans = planner(dataset_name, **options).plan_experiment()
    directory = Path(os.environ["nnUNet_preprocessed"], dataset_name)
    (directory / f"{plans['plans_name']}.json").rename(directory / _RESULT_FILE)


if __name__ == "__main__":
    _plan_experiment(sys.argv[1])
    os._exit(0)  # The plans are written, and shutting torch down takes longer than planning.
