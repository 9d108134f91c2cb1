"""Validates a scan's modality and intensity scale. A scan unlike the training data gets a plausible but wrong mask."""

import re
from typing import TYPE_CHECKING

import SimpleITK as sitk

from nnunet_ext.formats.plans import get_intensity_properties
from nnunet_ext.imaging.hounsfield import check_scale, compute_scan_intensities, has_air
from nnunet_ext.utils.errors import UserError

if TYPE_CHECKING:
    from nnunet_ext.inference.model import Model

# For each DICOM modality, the tokens that denote it in the name of a channel.
_MODALITY_PATTERNS = {
    "CT": "(cb|nc|ce)?cta?",
    "MR": r"mr[ia]?|t[12](w|c|ce|gd|n|f)?|flair|adc|dwi|mprage",
    "PT": "pet|pt|suv",
    "US": "us|ultrasound",
}


def validate_channel(image: sitk.Image, modality: str | None, model: "Model", index: int, name: object) -> None:
    """Raise a UserError if ``image`` cannot be the model's channel ``index``. ``modality`` is a DICOM series'."""
    channel_name, foreground = model.dataset.channels[index], get_intensity_properties(model.plans.plans)[str(index)]
    profiles = [fold.intensity_profiles[index] for fold in model.facts.values() if index < len(fold.intensity_profiles)]
    tokens = re.findall(r"[a-z]+[12]?[a-z]*", channel_name.casefold())
    expected = {code for code, pattern in _MODALITY_PATTERNS.items() if any(re.fullmatch(pattern, t) for t in tokens)}
    is_absolute = model.configuration.normalization_schemes[index] == "CTNormalization"
    is_named_ct = channel_name.strip().casefold() == "ct"
    if is_absolute and is_named_ct:
        expected.add("PT")  # Only that name selects CT's normalization, so users give it to PET too.
    if any(profile.is_hounsfield for profile in profiles):
        excludes_ct = False  # The training scans were CT, whatever the channel is named.
        expected |= {"CT"} if expected else set()
    elif expected:
        excludes_ct = "CT" not in expected
    else:  # Without a telling name, a channel is not CT if no labeled training voxel was negative.
        excludes_ct = not is_absolute and foreground.get("min", -1) >= 0
    if modality is None and excludes_ct and foreground["percentile_00_5"] > -100 and has_air(image):
        intensities = compute_scan_intensities(sitk.GetArrayViewFromImage(image))
        modality = None if any(profile.accepts_scan(intensities) for profile in profiles) else "CT"
    try:
        is_unexpected = modality in _MODALITY_PATTERNS and modality not in expected
        if is_unexpected and (expected or (excludes_ct and modality == "CT")):
            raise UserError(
                f"{name} is {modality}, and the model takes {channel_name!r}. Choose another scan or model."
            )
        if is_absolute or is_named_ct:
            check_scale(image, foreground, name, profiles)
    except UserError as error:
        hint = "disable this check (--allow_non_hu, or check_hounsfield=False in the settings)"
        raise UserError(f"{error} If the model was trained on such scans, {hint}.") from error
