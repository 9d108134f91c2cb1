"""The files of the cases in a configuration's data directory, in the format of either release.

Up to 2.8, a case's properties are ``CASE.pkl`` and include its foreground sampling locations. From 2.9, they are
``CASE_properties.json``, and the locations of all cases are in ``fg_sampling/``. Imports nnU-Net lazily.
"""

import json
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.utils.files import atomic_write

SAMPLING_PARAMETERS: dict[str, Any] = {"seed": 1234, "min_num_samples": 10_000, "min_percent_coverage": 0.01}
_JSON_SUFFIX, _PICKLE_SUFFIX = "_properties.json", ".pkl"
_IMAGE_SUFFIX, _MASK_SUFFIX = ".b2nd", "_seg.b2nd"

ClassLocations = Mapping[Any, Any]
"""For each label or region, its sampled voxels as rows of (channel, z, y, x), or ``[]``."""


def list_cases(directory: Path) -> list[str]:
    """Return the sorted names of the cases in ``directory``, which need not exist."""
    suffixes = (_JSON_SUFFIX, _PICKLE_SUFFIX)
    return sorted({file.name.removesuffix(suffix) for suffix in suffixes for file in directory.glob(f"[!.]*{suffix}")})


def has_case_arrays(directory: Path, case: str) -> bool:
    """Return whether the case is stored with Blosc2, as opposed to the ``.npz`` files of early releases."""
    return all((directory / f"{case}{suffix}").exists() for suffix in (_IMAGE_SUFFIX, _MASK_SUFFIX))


def count_array_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.glob(f"[!.]*{_IMAGE_SUFFIX}"))


def open_case_arrays(directory: Path, case: str) -> tuple[Any, Any]:
    """Return the compressed image (channel, z, y, x) and mask (1, z, y, x), which are decompressed on indexing."""
    import blosc2

    image, mask = (blosc2.open(f"{directory / case}{suffix}", mode="r") for suffix in (_IMAGE_SUFFIX, _MASK_SUFFIX))
    return image, mask


def read_case_properties(directory: Path, case: str) -> dict[str, Any]:
    if (file := directory / f"{case}{_JSON_SUFFIX}").exists():
        return json.loads(file.read_bytes(), object_hook=_decode_tagged_value)
    if IS_NNUNET_2_9:
        from nnunetv2.utilities.serialization import load_properties  # It restricts what a pickle may import.

        return load_properties(str(directory / case))
    return pickle.loads((directory / f"{case}{_PICKLE_SUFFIX}").read_bytes())


def convert_case_properties(directory: Path, sample_locations: Callable[[np.ndarray], ClassLocations]) -> None:
    """Rewrite the JSON properties of 2.9 as pickles if the installed release predates them. 2.9 reads those too."""
    for file in () if IS_NNUNET_2_9 else list(directory.glob(f"[!.]*{_JSON_SUFFIX}")):
        case = file.name.removesuffix(_JSON_SUFFIX)
        with suppress(FileNotFoundError):  # Another process has converted the case meanwhile.
            properties = read_case_properties(directory, case)
            properties["class_locations"] = sample_locations(open_case_arrays(directory, case)[1][:])
            with atomic_write(directory / f"{case}{_PICKLE_SUFFIX}") as staging_path:
                staging_path.write_bytes(pickle.dumps(properties))
            file.unlink()


class CaseWriter:
    """Writes cases into ``directory`` as the installed release does, from any number of threads.

    ``class_keys`` are the labels or regions for which locations are sampled. Call ``close`` after the last case.
    """

    def __init__(self, directory: Path, patch_size: Sequence[int], class_keys: Sequence[Any]) -> None:
        self._directory, self._patch_size, self._lock = directory, patch_size, threading.Lock()
        directory.mkdir()
        if IS_NNUNET_2_9:
            from nnunetv2.training.dataloading.foreground_locations import ForegroundLocationsWriter

            self._store = ForegroundLocationsWriter(str(directory), class_keys, sampling_parameters=SAMPLING_PARAMETERS)

    def write_case(
        self, case: str, image: np.ndarray, mask: np.ndarray, properties: Mapping[str, Any], locations: ClassLocations
    ) -> None:
        """Write ``image`` (channel, z, y, x) and ``mask`` (1, z, y, x)."""
        import blosc2
        from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

        if IS_NNUNET_2_9:
            from nnunetv2.training.dataloading.foreground_locations import ravel_coords

            flat = mask.ravel()
            run_values = np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])
            properties = {**properties, "present_labels": np.unique(run_values).tolist()}
            indices = {key: ravel_coords(rows, mask.shape[1:]) for key, rows in locations.items() if len(rows)}
            with self._lock:
                self._store.add(case, mask.shape[1:], indices)
        else:
            properties = {**properties, "class_locations": locations}
        mask = mask.astype(np.int16)
        blocks, chunks = comp_blosc2_params(image.shape, self._patch_size, image.itemsize)
        mask_blocks, mask_chunks = comp_blosc2_params(mask.shape, self._patch_size, mask.itemsize)
        stem = str(self._directory / case)
        try:
            # nnU-Net's LZ4HC would take longer than all other steps together, and saves little space.
            nnUNetDatasetBlosc2.save_case(
                image, mask, properties, stem, chunks, blocks, mask_chunks, mask_blocks, 9, blosc2.Codec.LZ4
            )
        except RuntimeError as error:
            raise OSError(f"Could not write {stem}{_IMAGE_SUFFIX} ({error}). Check the free disk space.") from error

    def close(self) -> None:
        if IS_NNUNET_2_9:
            self._store.finalize()


def _decode_tagged_value(value: dict[str, Any]) -> Any:
    """Restore the types in case properties that nnU-Net's JSON marks with a tag."""
    match value.get("$type"):
        case "tuple":
            return tuple(value["items"])
        case "dict" | "OrderedDict":
            return dict(value["items"])
        case "ndarray":
            return np.array(value["values"], value["dtype"]).reshape(value["shape"])
        case "numpy_list":
            return list(np.array(value["values"], value["dtype"]))
        case "numpy":
            return np.dtype(value["dtype"]).type(value["value"])
    return value
