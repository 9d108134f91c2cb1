"""Loading checkpoints of either format without running code from them, and saving them in the installed format."""

import io
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.upstream.checkpoint_arrays import read_safetensors, translate_read_errors
from nnunet_ext.upstream.checkpoint_files import (
    CHECKPOINT_EXTENSIONS,
    FINAL_CHECKPOINT,
    SAFETENSORS_EXTENSION,
    get_checkpoint_name,
    get_checkpoint_path,
)
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write

# The training log in a checkpoint contains NumPy scalars. NumPy 1 and 2 pickle them under different module names.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]
_TRAINING_STATE_KEYS = ("optimizer_state", "grad_scaler_state")


class UntrustedCheckpointError(UserError):
    """A pickled checkpoint contains objects whose construction could run code."""


def load_checkpoint_data(
    path: Path | zipfile.Path, keys: Iterable[str] | None = None, *, trusted: bool = False
) -> dict[str, Any]:
    """Return the entries ``keys`` (None: all) that the checkpoint at ``path`` has, with tensors on the CPU.

    A ``trusted`` pickle is loaded without restriction.

    Raises:
        UntrustedCheckpointError: A pickle contains more than tensors and plain data.
        UserError: The file is truncated, corrupt or not a checkpoint.
    """
    with translate_read_errors(path):
        if path.suffix == SAFETENSORS_EXTENSION:
            return read_safetensors(path, keys, _copy_to_tensor)
        source = path if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        try:
            with torch.serialization.safe_globals(_NUMPY_SCALARS):
                checkpoint = torch.load(source, map_location="cpu", weights_only=not trusted)
        except pickle.UnpicklingError as error:
            if not zipfile.is_zipfile(source):
                raise
            raise UntrustedCheckpointError(
                f"{path} contains more than tensors and plain data, so loading it could run code. "
                "If you trust it, use nnU-Net's own commands with nnUNet_allow_unsafe_pickle=1."
            ) from error
        return {key: checkpoint[key] for key in (checkpoint.keys() if keys is None else keys) if key in checkpoint}


def save_checkpoint_data(checkpoint: dict[str, Any], path: Path) -> Path:
    """Write ``checkpoint`` atomically and durably as the installed release would, and return the file's path.

    The extension of ``path`` is replaced by the release's, and a file of that name in the other format is deleted.
    From 2.9, the final checkpoint omits the state of the optimizer and of the gradient scaler.
    """
    path = get_checkpoint_path(path.parent, path.name)
    with atomic_write(path) as staging_path:
        if IS_NNUNET_2_9:
            from nnunetv2.utilities.checkpoints import save_checkpoint_file

            omitted = _TRAINING_STATE_KEYS if path.stem == FINAL_CHECKPOINT else ()
            save_checkpoint_file({key: checkpoint[key] for key in checkpoint if key not in omitted}, str(staging_path))
        else:
            with staging_path.open("wb") as file:  # Given a path, torch would store the file's name in the archive.
                torch.save(checkpoint, file)
        with staging_path.open("ab") as file:
            os.fsync(file.fileno())
    path.with_suffix(CHECKPOINT_EXTENSIONS[1]).unlink(missing_ok=True)
    return path


def prepare_pretrained_checkpoint(path: Path, output_directory: Path) -> Path:
    """Return a file with the weights of ``path`` that the installed release accepts for ``-pretrained_weights``.

    That is ``path`` itself, unless the release predates safetensors and needs a copy in ``output_directory``.
    """
    if IS_NNUNET_2_9 or path.suffix != SAFETENSORS_EXTENSION:
        return path
    weights = load_checkpoint_data(path, ["network_weights"])
    return save_checkpoint_data(weights, output_directory / f"pretrained_{get_checkpoint_name(path.name)}")


def _copy_to_tensor(array: np.ndarray, dtype_code: str) -> torch.Tensor:
    tensor = torch.from_numpy(array.copy())
    return tensor.view(torch.bfloat16) if dtype_code == "BF16" else tensor
