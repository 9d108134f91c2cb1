"""Runs ``nnUNetv2_train`` in this process, and recognizes it among the processes of this host."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import psutil

from nnunet_ext.utils.paths import get_root_directory

TrainingMode = Literal["train", "resume", "validate"]
_PROGRAM = "nnUNetv2_train"
_MODE_FLAGS = {"train": [], "resume": ["--c"], "validate": ["--val"]}


@dataclass(frozen=True)
class TrainingCommand:
    """The arguments that identify a fold. ``dataset`` is the full name, such as ``Dataset003_Liver``."""

    dataset: str
    trainer: str
    plans: str
    configuration: str
    fold: str

    def run(self, mode: TrainingMode, device: str, gpu_count: int, npz: bool, pretrained_weights: Path | None) -> None:
        """Call the program's entry point, which sets this process's ``sys.argv`` and torch's thread counts."""
        from nnunetv2.run.run_training import run_training_entry

        sys.argv = [_PROGRAM, self.dataset, self.configuration, self.fold, "-tr", self.trainer, "-p", self.plans]
        sys.argv += ["-device", device, "-num_gpus", str(gpu_count), *["--npz"] * npz, *_MODE_FLAGS[mode]]
        sys.argv += ["-pretrained_weights", str(pretrained_weights)] if pretrained_weights else []
        print(*sys.argv)
        run_training_entry()

    def find_process(self) -> int | None:
        """Return the ID of a process that is training this fold into the same ``nnUNet_results``, if there is one."""
        dataset_id = self.dataset.removeprefix("Dataset").partition("_")[0]
        dataset_names = self.dataset, dataset_id, dataset_id.lstrip("0")
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                argv = process.cmdline()
                next_token = {"-tr": "nnUNetTrainer", "-p": "nnUNetPlans"} | dict(pairwise(argv))
                if (
                    any(Path(token).stem == _PROGRAM for token in argv[:3])
                    and (next_token["-tr"], next_token["-p"]) == (self.trainer, self.plans)
                    and next_token.get(self.configuration) == self.fold
                    and any(next_token.get(name) == self.configuration for name in dataset_names)
                    and _get_results_root(process) == get_root_directory("nnUNet_results").resolve()
                ):
                    return process.pid
        return None


def _get_results_root(process: psutil.Process) -> Path | None:
    environment = process.environ()  # On Windows, psutil returns the names in upper case.
    directory = environment.get("nnUNet_results") or environment.get("NNUNET_RESULTS")
    return Path(process.cwd(), directory).resolve() if directory else None
