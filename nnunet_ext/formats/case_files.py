"""Finding each case's mask or scan in a directory, by its name."""

from collections.abc import Collection, Mapping
from pathlib import Path

from nnunet_ext.formats.case_names import format_channel_stem, normalize_case_name
from nnunet_ext.imaging.reading import IMAGE_EXTENSIONS, get_image_stem
from nnunet_ext.imaging.reading.raster import RASTER_EXTENSIONS, get_raster_stem
from nnunet_ext.utils.errors import UserError, format_truncated_list

MASKS_DIRECTORY = "gt_segmentations"  # in a preprocessed dataset


def find_masks(directory: Path) -> dict[str, Path]:
    """Return ``list_masks`` of a directory that must exist and contain masks."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Check the path.")
    if not (masks := list_masks(directory)):
        extensions = ", ".join(IMAGE_EXTENSIONS + RASTER_EXTENSIONS)
        raise UserError(f"{directory} contains no file that ends in {extensions}. Check the path.")
    return masks


def list_masks(directory: Path) -> dict[str, Path]:
    """Return the image files directly in ``directory`` by case. Raster images next to other images are previews."""
    masks: dict[str, Path] = {}
    for get_stem in (get_image_stem, get_raster_stem):
        for path in sorted(directory.iterdir()):
            case = normalize_case_name(get_stem(path.name) or "")
            if case and not path.is_dir() and masks.setdefault(case, path) != path:
                raise UserError(f"{masks[case]} and {path} are the same case. Move one of them away.")
        if masks:
            break
    return masks


def select_case_files(
    files: Mapping[str, Path], cases: Collection[str], directory: Path, file_type: str, hint: str
) -> dict[str, Path]:
    """Return the files of ``cases``, none of which may be missing. The other arguments are for that message."""
    if missing := [case for case in cases if case not in files]:
        names = format_truncated_list(missing)
        raise UserError(f"{directory} has no {file_type} for {len(missing)} of {len(cases)} cases: {names}. {hint}")
    return {case: files[case] for case in cases}


def find_images(directory: Path, cases: Collection[str]) -> dict[str, Path]:
    """Return the first channel of each case, which is named ``CASE_0000`` or ``CASE``."""
    files = find_masks(directory)
    files |= {case: files[stem] for case in cases if (stem := format_channel_stem(case, 0)) in files}
    return select_case_files(files, cases, directory, "image", "Name them CASE_0000 or CASE, like the masks.")
