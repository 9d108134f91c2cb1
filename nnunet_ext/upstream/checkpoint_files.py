"""The names of checkpoint files: nnU-Net writes ``.pth`` up to 2.8 and ``.safetensors`` from 2.9. Imports no torch."""

import zipfile
from pathlib import Path

from nnunet_ext.upstream import IS_NNUNET_2_9

FINAL_CHECKPOINT, BEST_CHECKPOINT, LATEST_CHECKPOINT = "checkpoint_final", "checkpoint_best", "checkpoint_latest"
PICKLE_EXTENSION, SAFETENSORS_EXTENSION = ".pth", ".safetensors"
CHECKPOINT_EXTENSIONS = (
    (SAFETENSORS_EXTENSION, PICKLE_EXTENSION) if IS_NNUNET_2_9 else (PICKLE_EXTENSION, SAFETENSORS_EXTENSION)
)
"""The first is the extension that the installed release writes."""


def get_checkpoint_name(filename: str) -> str:
    """Return ``filename`` without a checkpoint extension."""
    return filename.rpartition(".")[0] if filename.endswith(CHECKPOINT_EXTENSIONS) else filename


def get_checkpoint_path(directory: Path, name: str = FINAL_CHECKPOINT) -> Path:
    """Return the path at which the installed release writes the checkpoint ``name``."""
    return directory / (get_checkpoint_name(name) + CHECKPOINT_EXTENSIONS[0])


def find_checkpoint[AnyPath: (Path, zipfile.Path)](directory: AnyPath, name: str = FINAL_CHECKPOINT) -> AnyPath | None:
    """Return the file of the checkpoint ``name`` in either format, or None if ``directory`` has none.

    If both formats exist, the extension in ``name`` takes precedence, and then the installed release's format.
    """
    filenames = (name, *(get_checkpoint_name(name) + extension for extension in CHECKPOINT_EXTENSIONS))
    return next((directory / filename for filename in filenames if (directory / filename).is_file()), None)


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the sorted checkpoint files of the fold in ``directory``, in both formats."""
    return sorted(path for path in directory.glob("checkpoint_*") if path.suffix in CHECKPOINT_EXTENSIONS)
