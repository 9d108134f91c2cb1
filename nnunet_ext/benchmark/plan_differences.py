"""Describes how a model's plans depart from nnU-Net's default plans for the same dataset."""

from collections.abc import Callable, Iterable
from typing import Any

from nnunet_ext.formats.plans import Plans, get_model_settings
from nnunet_ext.formats.provenance import Provenance

# These do not describe the method. The default reader depends on the release of nnU-Net.
_IGNORED_SETTINGS = ("data_identifier", "image_reader_writer", "_kw_requires_import")
_PER_STAGE_SETTINGS = ("n_conv_per_stage", "n_conv_per_stage_decoder", "kernel_sizes", "strides")


def format_shape(numbers: Iterable[float]) -> str:
    return " x ".join(f"{number:.4g}" for number in numbers)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return "/".join("x".join(map(str, item)) if isinstance(item, list) else _format_value(item) for item in value)
    if isinstance(value, dict):
        return " ".join(f"{key}={_format_value(item)}" for key, item in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value).rpartition(".")[2]


_SETTINGS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "network_class_name": ("network", _format_value),
    "features_per_stage": ("features by stage", _format_value),
    "n_stages": ("stages", str),
    "n_conv_per_stage": ("encoder convolutions", _format_value),
    "n_blocks_per_stage": ("encoder blocks", _format_value),
    "n_conv_per_stage_decoder": ("decoder convolutions", _format_value),
    "spacing": ("spacing", lambda spacing: f"{format_shape(spacing)} mm"),
    "patch_size": ("patch", format_shape),
    "batch_dice": ("Dice loss pooled over the batch", lambda is_pooled: "on" if is_pooled else "off"),
}


def describe_departures(plans: Plans, configuration: str, default_plans: Plans | None) -> list[str]:
    """List each setting that differs from the default, as in ``"batch size 4 (default 2)"``.

    Without ``default_plans``, the main settings are listed. A configuration that those lack is compared with
    ``2d`` or ``3d_fullres``.
    """
    actual = _flatten_settings(plans, configuration)
    names = (configuration, "2d" if len(actual["patch_size"]) == 2 else "3d_fullres")
    name = next((name for name in names if default_plans and name in default_plans["configurations"]), None)
    default = _flatten_settings(default_plans, name) if default_plans and name else {}
    departures = []
    for key in dict.fromkeys([*_SETTINGS, *actual] if default else [*_SETTINGS, "batch_size"]):
        if key not in actual or (key in default and _is_default(key, actual[key], default[key])):
            continue
        title, format_value = _SETTINGS.get(key, (key.replace("_", " "), _format_value))
        suffix = f" (default {format_value(default[key])})" if key in default else ""
        departures.append(f"{title} {format_value(actual[key])}{suffix}")
    return departures


def _is_default(key: str, value: Any, default: Any) -> bool:
    """Compare with the tolerance of float32. A per-stage list that only has fewer stages is implied by their count."""
    if key in _PER_STAGE_SETTINGS and isinstance(value, list) and isinstance(default, list):
        default = default[: len(value)]
    return not Provenance({key: [default]}).find_changes({key: [value]})


def _flatten_settings(plans: Plans, configuration: str) -> dict[str, Any]:
    settings = get_model_settings(plans, configuration)
    architecture, intensities = dict(settings.pop("architecture", {})), settings.pop("intensities")
    settings |= architecture.pop("arch_kwargs", {}) | architecture
    for channel, scheme in enumerate(settings["normalization_schemes"]):
        if scheme == "CTNormalization":  # No other scheme reads the intensities.
            low, high, mean, sd = (
                intensities[str(channel)][key] for key in ("percentile_00_5", "percentile_99_5", "mean", "std")
            )
            settings[f"channel_{channel}_intensities"] = f"{low:.0f} to {high:.0f}, minus {mean:.0f}, over {sd:.0f}"
    return {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}
