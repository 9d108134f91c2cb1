"""Exports a model as a zip to share. It has the layout of nnUNet_results, so nnU-Net's own installer accepts it."""

import json
import logging
import re
import zipfile
from pathlib import Path

import msgspec

from nnunet_ext import __version__
from nnunet_ext.formats.fold_record import FOLD_RECORD_FILE
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.inference.backends.network_builder import build_fold_ensemble
from nnunet_ext.inference.export.model_card import render_model_card
from nnunet_ext.inference.export.onnx_export import export_onnx
from nnunet_ext.inference.export.requirements import resolve_requirements
from nnunet_ext.inference.model import Model, load_stages, resolve_model
from nnunet_ext.inference.model.checkpoints import get_input_settings
from nnunet_ext.inference.model.files import EXPORT_FORMAT, EXPORT_MARKER_FILE
from nnunet_ext.inference.model.postprocessing_steps import POSTPROCESSING_FILE, serialize_postprocessing
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT
from nnunet_ext.upstream.checkpoints import save_checkpoint_data
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, atomic_write, check_not_exists, expand_path

logger = logging.getLogger(__name__)

MODEL_CARD_FILE = "MODEL_CARD.md"


def export(model: Model | StrPath, path: StrPath) -> float | None:
    """Save a model as a zip to share, or as an ONNX graph.

    Args:
        model: The result of ``load_model``, or a path that it accepts.
        path: The file to create, ending in ``.zip`` or ``.onnx``. It must not exist.

    Returns:
        For ONNX, the largest difference from torch's logits on a test tile. For a zip, None.

    Raises:
        UserError: ``path`` exists or has another extension, the model is invalid, or ONNX cannot represent it.
    """
    path = expand_path(path)
    if path.suffix.lower() == ".onnx":
        return export_onnx(resolve_model(model), path)
    if path.suffix.lower() != ".zip":
        raise UserError(f"The path {path} has the extension {path.suffix!r}, expected .zip or .onnx.")
    export_zip(resolve_model(model), path)
    return None


def export_zip(model: Model, path: StrPath) -> None:
    """Write the weights, plans, labels, post-processing and a model card; for a cascade, both stages.

    No log, case name or optimizer state is written.
    """
    check_not_exists(path := expand_path(path))
    stages, requirements = load_stages(model), resolve_requirements(model)
    with atomic_write(path) as staging_path, zipfile.ZipFile(staging_path, "w") as archive:
        for stage in stages:
            prefix = _add_model(archive, stage, requirements.trainer_name, staging_path.parent)
        marker = {"format": EXPORT_FORMAT, "written_by": f"nnunet-ext {__version__}"}
        archive.writestr(f"{prefix}/{EXPORT_MARKER_FILE}", json.dumps(marker))
        archive.writestr(f"{prefix}/{MODEL_CARD_FILE}", render_model_card(model, requirements).encode(errors="replace"))
    if requirements.needs_source_file:
        logger.warning(requirements.description)


def _add_model(archive: zipfile.ZipFile, model: Model, trainer_name: str, temp_directory: Path) -> str:
    """Write ``model`` under ``trainer_name``, and return its directory in the archive."""
    build_fold_ensemble(model)  # Rejects weights that do not fit the plans.
    names = (model.plans.dataset_name, str(ModelName(trainer_name, model.plans.plans_name, model.configuration_name)))
    prefix = "/".join(re.sub(r"[/\\:]|^\.", "_", name) for name in names)
    documents = {"plans.json": model.plans.plans, "dataset.json": model.dataset.get_shareable_content()}
    documents[FOLD_RECORD_FILE] = _create_record(model).to_json()
    if model.largest_only:
        documents[POSTPROCESSING_FILE] = serialize_postprocessing(model.largest_only)
    for name, json_data in documents.items():
        archive.writestr(f"{prefix}/{name}", json.dumps(json_data, indent=2))
    for fold, checkpoint in model.checkpoints.items():
        entries = {key: value for key, value in checkpoint.items() if key != "input_settings"}
        file = save_checkpoint_data(entries | {"trainer_name": trainer_name}, temp_directory / FINAL_CHECKPOINT)
        archive.write(file, f"{prefix}/fold_{fold}/{file.name}")
        file.unlink()
    return prefix


def _create_record(model: Model) -> Provenance:
    """The record includes an orientation that was read from the dataset on this host."""
    facts = {
        fold: msgspec.structs.replace(
            metadata, started=None, orientations=metadata.orientations or dict(model.orientations)
        ).to_json()
        for fold, metadata in model.facts.items()
    }
    plans = get_input_settings(model.plans.plans, model.configuration_name)
    sources = {"weights": model.weight_digests, "plans": plans, "labels": model.dataset.get_sources()["labels"]}
    return Provenance(sources, facts)
