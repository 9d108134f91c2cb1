"""Locates and reads the files of a model, in a directory or in a zip."""

import json
import logging
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_ext.formats.fold_record import ALL_FOLD
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.upstream.checkpoint_files import CHECKPOINT_EXTENSIONS, find_checkpoint
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import MAX_JSON_BYTES, read_json

logger = logging.getLogger(__name__)

EXPORT_FORMAT = 1
EXPORT_MARKER_FILE = "export.json"
MAX_ZIP_BYTES = 16 * 2**30
MAX_ZIP_RATIO = 20  # Weights hardly compress, so a zip that unpacks to many times its size is not a model.

ModelPath = Path | zipfile.Path


def read_model_json(file: ModelPath) -> Any:
    if isinstance(file, Path):
        return read_json(file)
    try:
        with file.open("rb") as stream:
            return json.loads(stream.read(MAX_JSON_BYTES))
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} is corrupt, or larger than {MAX_JSON_BYTES >> 20} MiB. Copy the zip again.") from error


def find_model_directory(source: Path, configuration: str | None) -> ModelPath:
    """Return ``source`` if it is a model, or else the one model in that directory or zip that has ``configuration``."""
    if not source.exists():
        raise UserError(f"There is no model at {source}. Pass a results directory or an exported zip.")
    candidates: Sequence[ModelPath]
    if source.is_dir():  # nnUNetv2_hub download writes DATASET/VARIANT.
        candidates = sorted(file.parent for pattern in ("*", "*/*") for file in source.glob(f"{pattern}/plans.json"))
        candidates = [directory for directory in candidates if list_fold_names(directory)]
        if not candidates or (source / "plans.json").exists():
            return source
    else:
        candidates = _list_zipped_models(source)
    if configuration:
        selected = [each for each in candidates if ModelName.parse(each.name).configuration == configuration]
    else:
        selected = [each for each in candidates if (each / EXPORT_MARKER_FILE).exists()] or list(candidates)
    if len(selected) != 1:
        raise UserError(
            f"Cannot tell which model in {source} to use. It contains: "
            f"{', '.join(each.name for each in candidates) or 'none'}. "
            "Choose one with -c, or in Python with load_model's configuration."
        )
    return selected[0]


def find_fold_checkpoints(
    directory: ModelPath, requested: Sequence[int | str] | None, checkpoint: str
) -> dict[str, ModelPath]:
    """Return the file of ``checkpoint`` by fold. The default is every numbered fold that has it, or else ``all``."""
    names = list_fold_names(directory)
    available = {name: file for name in names if (file := find_fold_checkpoint(directory, name, checkpoint))}
    folds = [str(fold) for fold in requested or [name for name in available if name.isdecimal()] or [ALL_FOLD]]
    if missing := [fold for fold in folds if fold not in available]:
        which = f"fold {', '.join(missing)}" if requested else "any fold"
        raise UserError(
            f"{directory} has no {checkpoint} for {which}. Folds that have it: {', '.join(available) or 'none'}. "
            "Check the folds (-f), let the training finish, or choose another checkpoint (-chk)."
        )
    if not requested and (unfinished := [f"fold_{name}" for name in names if name.isdecimal() and name not in folds]):
        omitted = format_truncated_list(unfinished)
        logger.warning("%s is used without %s, which has no %s.", directory, omitted, checkpoint)
    return {fold: available[fold] for fold in folds}


def find_fold_checkpoint(directory: Any, fold: str, checkpoint: str) -> ModelPath | None:
    return find_checkpoint(directory / f"fold_{fold}", checkpoint)


def list_fold_names(directory: ModelPath) -> list[str]:
    return sorted(child.name.removeprefix("fold_") for child in directory.iterdir() if child.name.startswith("fold_"))


def _list_zipped_models(path: Path) -> list[zipfile.Path]:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UserError(f"{path} is neither a results directory nor a complete zip. Copy it again.") from error
    unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
    if unpacked_bytes > min(MAX_ZIP_BYTES, MAX_ZIP_RATIO * path.stat().st_size + MAX_JSON_BYTES):
        raise UserError(
            f"{path} unpacks to {unpacked_bytes >> 20} MiB. The limit is {MAX_ZIP_BYTES >> 30} GiB, and "
            f"{MAX_ZIP_RATIO} times the size of the zip. If you trust it, unpack it and pass the directory."
        )
    names = archive.namelist()
    prefixes = {name.rpartition("fold_")[0] for name in names if name.endswith(CHECKPOINT_EXTENSIONS)}
    return [zipfile.Path(archive, prefix) for prefix in sorted(prefixes) if f"{prefix}plans.json" in names]
