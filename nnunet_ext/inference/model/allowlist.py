"""The components that a model's plans may name. nnU-Net imports and calls them, so they are validated first."""

import importlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from nnunet_ext.formats.plans import RESAMPLING_TARGETS
from nnunet_ext.upstream.model_sharing import list_plugin_packages
from nnunet_ext.utils.errors import UserError

# As on nnU-Net's model hub. Its predictors also accept a module class of any package that happens to be imported.
NETWORK_PACKAGES = ("dynamic_network_architectures",)
LAYER_PACKAGES = ("torch.nn", *NETWORK_PACKAGES)
_MOVED_CLASSES = {
    "dynamic_network_architectures.architectures.residual_unet.ResidualEncoderUNet": (
        "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
    )
}

REORIENTING_READERS = {"SimpleITKIOWithReorient", "NibabelIOWithReorient"}
RASTER_READERS = {"NaturalImage2DIO", "Tiff3DIO"}
READERS = {"SimpleITKIO", "NibabelIO"} | REORIENTING_READERS | RASTER_READERS
RESAMPLERS = {"resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"}
NORMALIZERS = {f"{name}Normalization" for name in ("CT", "ZScore", "No", "RescaleTo01", "RGBTo01")}


class UntrustedModelError(UserError):
    """A model that may be valid, but needs code that only nnU-Net's own predictor will run."""


def validate_plan_names(plans: Mapping[str, Any], configuration: Mapping[str, Any], source: object) -> None:
    """Reject plans that name a component that is not allowed. ``configuration`` has its inheritance resolved."""
    resolve_architecture(configuration, source)
    checks: list[tuple[str, Iterable[Any], Collection[str]]] = [
        ("reader", [plans["image_reader_writer"]], READERS),
        ("resampler", [configuration[f"resampling_fn_{target}"] for target in RESAMPLING_TARGETS], RESAMPLERS),
        ("normalizer", configuration["normalization_schemes"], NORMALIZERS),
        ("preprocessor", [configuration["preprocessor_name"]], {"DefaultPreprocessor"}),
        ("label manager", [plans.get("label_manager", "LabelManager")], {"LabelManager"}),
    ]
    for role, names, allowed in checks:
        for name in names:
            if not isinstance(name, str) or name not in allowed:
                raise _make_untrusted_error(source, role, name, " or ".join(sorted(allowed)))


def resolve_architecture(configuration: Mapping[str, Any], source: object) -> tuple[type[nn.Module], dict[str, Any]]:
    """Return the network class and its arguments, with each class name replaced by the allowed class."""
    architecture = configuration["architecture"]
    arguments = dict(architecture["arch_kwargs"])
    for key in architecture["_kw_requires_import"]:
        if isinstance(value := arguments[key], list):
            arguments[key] = [name and _resolve_class(name, LAYER_PACKAGES, "layer", source) for name in value]
        elif value is not None:
            arguments[key] = _resolve_class(value, LAYER_PACKAGES, "layer", source)
    name = architecture["network_class_name"]
    return _resolve_class(_MOVED_CLASSES.get(name, name), NETWORK_PACKAGES, "network", source), arguments


def _resolve_class(name: str, packages: Sequence[str], role: str, source: object) -> type[nn.Module]:
    prefixes = tuple(f"{package}." for package in packages)
    if not name.startswith(prefixes):
        prefixes += tuple(f"{package}." for package in list_plugin_packages())
    module_name, _, class_name = name.rpartition(".")
    if name.startswith(prefixes) and "._" not in name:  # Importing a module such as __main__ would run a program.
        with suppress(ImportError):
            value = getattr(importlib.import_module(module_name), class_name, None)
            if isinstance(value, type) and issubclass(value, nn.Module) and f"{value.__module__}.".startswith(prefixes):
                return value
    raise _make_untrusted_error(source, role, name, f"a torch module class of {' or '.join(packages)}")


def _make_untrusted_error(source: object, role: str, name: object, expected: str) -> UntrustedModelError:
    return UntrustedModelError(
        f"{source} names the {role} {name!r}, expected {expected}. If you trust this model, use nnUNetv2_predict."
    )
