"""Exports a model as one ONNX graph that is verified against torch, with the constants of its preprocessing."""

import os
import warnings
from typing import Any

import numpy as np
import torch

from nnunet_ext.inference.backends.network_builder import build_fold_ensemble
from nnunet_ext.inference.export.model_card import render_model_card
from nnunet_ext.inference.export.requirements import resolve_requirements
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.model.files import EXPORT_FORMAT
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, atomic_write, check_not_exists, expand_path, write_json
from nnunet_ext.utils.global_state import override_mapping_item

TOLERANCE = 0.005  # of the range of the logits
MAX_BYTES = 2**31 - 2**24  # ONNX's limit for one file, minus space for the graph


@override_mapping_item(os.environ, "ORT_DISABLE_TELEMETRY", "1")
def export_onnx(model: Model, path: StrPath) -> float:
    """Write the mean of the folds' logits for one tile to ``path``, and the constants to the same name with ``.json``.

    The model card ends in ``.card.md``. Returns the largest difference between a logit from ONNX Runtime and from
    torch, on a test tile.
    """
    path = expand_path(path)
    for target in (path, path.with_suffix(".json"), card_path := path.with_suffix(".card.md")):
        check_not_exists(target)
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UserError("Exporting to ONNX needs more packages: pip install onnx onnxruntime onnxscript") from error
    onnxruntime.disable_telemetry_events()

    ensemble = build_fold_ensemble(model)
    if sum(weight.nbytes for weight in ensemble.parameters()) > MAX_BYTES:
        raise UserError(f"The folds of {model.directory} exceed ONNX's limit of 2 GiB. Export one fold (-f) at a time.")
    tile = _create_test_tile(model)
    with atomic_write(path) as staging_path, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["logits"]}
        program: Any = torch.onnx.export(ensemble, (tile,), dynamo=True, verbose=False, **names)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with paths from this host.
        program.save(staging_path, external_data=False)
        expected = ensemble(tile).numpy()
        session = onnxruntime.InferenceSession(staging_path, providers=["CPUExecutionProvider"])
        difference = float(np.abs(session.run(None, {"image": tile.numpy()})[0] - expected).max())
        if not difference <= TOLERANCE * np.ptp(expected):
            raise UserError(
                f"The ONNX graph of {model.directory} differs from torch by {difference:.3g} in a logit, "
                "so it was not saved. Export a zip instead."
            )
        write_json(path.with_suffix(".json"), _collect_constants(model))
        card = render_model_card(model, resolve_requirements(model))
        with atomic_write(card_path) as card_staging_path:
            card_staging_path.write_text(card, encoding="utf-8", errors="replace")
    return difference


def _create_test_tile(model: Model) -> torch.Tensor:
    """Return noise with a constant half, like the air around a body. A lung mask covers all of it."""
    shape = (1, model.input_channels, *model.configuration.patch_size)
    tile = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    tile[..., : shape[-1] // 2] = -3
    if model.dataset.lung_mask_channel is not None:
        tile[:, model.dataset.lung_mask_channel] = 1
    return tile


def _collect_constants(model: Model) -> dict[str, Any]:
    configuration, plans = model.configuration, model.plans
    schemes = zip(
        model.dataset.channels, configuration.normalization_schemes, configuration.use_mask_for_norm, strict=True
    )
    return {
        "format": EXPORT_FORMAT,
        "trainer": model.trainer_name,
        "folds": list(model.checkpoints),
        "orientation": max(model.orientations, key=model.orientations.__getitem__, default=None),
        "transpose_forward": plans.transpose_forward,
        "channels": [
            {"name": name, "normalization": scheme, "use_mask_for_norm": masked}
            | plans.foreground_intensity_properties_per_channel[str(index)]
            for index, (name, scheme, masked) in enumerate(schemes)
        ],
        "lung_mask_channel": model.dataset.lung_mask_channel,
        "previous_stage": configuration.previous_stage_name,
        "spacing": configuration.spacing,
        "resampling": {
            key: value for key, value in configuration.configuration.items() if key.startswith("resampling")
        },
        "patch_size": configuration.patch_size,
        "mirror_axes": model.mirror_axes,
        "activation": "sigmoid" if model.labels.has_regions else "softmax",
        "labels": model.dataset.content["labels"],
        "regions_class_order": model.labels.regions_class_order,
        "largest_component_of": model.largest_only,
    }
