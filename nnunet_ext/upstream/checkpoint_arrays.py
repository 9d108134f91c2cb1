"""Decoding nnU-Net's safetensors layout, and reading the weights of either format as arrays. Imports no torch."""

import io
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.upstream.checkpoint_files import SAFETENSORS_EXTENSION
from nnunet_ext.utils.errors import UserError

_STATE_TENSOR, _FORMAT_VERSION = "__nnunet_checkpoint_state__", 1
_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format
# The dtype code of safetensors, the storage class of torch.save, and NumPy's dtype. bfloat16 is read as its bits.
_DTYPES = (
    ("F64", "DoubleStorage", "<f8"),
    ("F32", "FloatStorage", "<f4"),
    ("F16", "HalfStorage", "<f2"),
    ("BF16", "BFloat16Storage", "<u2"),
    ("C64", "ComplexFloatStorage", "<c8"),
    ("I64", "LongStorage", "<i8"),
    ("I32", "IntStorage", "<i4"),
    ("I16", "ShortStorage", "<i2"),
    ("I8", "CharStorage", "i1"),
    ("U8", "ByteStorage", "u1"),
    ("BOOL", "BoolStorage", "?"),
)
_NUMPY_DTYPES = {name: np.dtype(dtype) for *names, dtype in _DTYPES for name in names}


def read_weight_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return a checkpoint's ``network_weights`` as read-only arrays, which are equal for both formats.

    Raises:
        UserError: The file is truncated, corrupt or not an nnU-Net checkpoint.
    """
    with translate_read_errors(path):
        if path.suffix == SAFETENSORS_EXTENSION:
            weights = read_safetensors(path, ["network_weights"], lambda array, _: array)["network_weights"]
            return {key: array for key, array in weights.items() if isinstance(array, np.ndarray)}
        with zipfile.ZipFile(path) as archive:
            weights = _ArrayUnpickler(archive).load()["network_weights"]
            return {key: read_array() for key, read_array in weights.items() if isinstance(read_array, partial)}


@contextmanager
def translate_read_errors(path: object) -> Iterator[None]:
    """Raise a ``UserError`` for the many exception types with which parsers report a corrupt checkpoint."""
    try:
        yield
    except (UserError, PermissionError, FileNotFoundError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{path} is truncated, corrupt or not an nnU-Net checkpoint. Copy it again.") from error


def read_safetensors(
    path: Path | zipfile.Path, keys: Iterable[str] | None, convert_tensor: Callable[[np.ndarray, str], Any]
) -> dict[str, Any]:
    """Return the entries ``keys`` (None: all) of a checkpoint in nnU-Net's safetensors layout.

    That layout stores each distinct tensor once, and all other values as tagged JSON in one more tensor. A file
    without that tensor is a bare ``state_dict``. ``convert_tensor`` receives a view of the file and its dtype code.
    """
    content = np.memmap(path, np.uint8, "r") if isinstance(path, Path) else np.frombuffer(path.read_bytes(), np.uint8)
    data_offset = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : min(data_offset, _MAX_HEADER_BYTES)].tobytes())
    metadata = header.pop("__metadata__", None) or {}
    if data_offset + max(entry["data_offsets"][1] for entry in header.values()) != len(content):
        raise ValueError("The file size differs from the size in the header.")

    def get_array(name: str) -> np.ndarray:
        start, end = (data_offset + offset for offset in header[name]["data_offsets"])
        return np.frombuffer(content[start:end], _NUMPY_DTYPES[header[name]["dtype"]]).reshape(header[name]["shape"])

    @cache
    def get_tensor(name: str) -> Any:
        return convert_tensor(get_array(name), header[name]["dtype"])

    def decode_value(value: Any) -> Any:
        match value:
            case list():
                return [decode_value(item) for item in value]
            case {"$type": "tensor"}:
                return get_tensor(value["name"])
            case {"$type": "tuple"}:
                return tuple(decode_value(value["items"]))
            case {"$type": "dict"}:
                return dict(decode_value(value["items"]))
            case {"$type": "OrderedDict"}:
                mapping = OrderedDict(decode_value(value["items"]))
                if module_versions := value.get("attributes", {}).get("_metadata"):
                    vars(mapping)["_metadata"] = decode_value(module_versions)
                return mapping
            case {"$type": "ndarray"}:
                return get_array(value["tensor"]["name"]).copy()
            case {"$type": "numpy_list"}:
                return value["values"]
            case {"$type": "numpy" | "torch.device" | "torch.dtype"}:  # Decoded as Python numbers and strings.
                return value["value"]
            case dict():
                return {key: decode_value(item) for key, item in value.items()}
        return value

    if _STATE_TENSOR not in header:
        return {"network_weights": {name: get_tensor(name) for name in header}}
    if (version := int(metadata["format_version"])) > _FORMAT_VERSION:
        raise UserError(f"{path} has format_version {version}, expected at most {_FORMAT_VERSION}. Upgrade nnunet-ext.")
    state = json.loads(get_array(_STATE_TENSOR).tobytes())
    return {key: decode_value(state[key]) for key in (state if keys is None else keys) if key in state}


class _Placeholder:
    """Replaces every object that a pickle names, other than tensors and ordered dictionaries."""

    def __init__(self, *_: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _ArrayUnpickler(pickle.Unpickler):
    """Reads the archive of ``torch.save`` without importing any name. A tensor becomes a function that reads it."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.read(member)))
        self._read_storage = cache(lambda key: archive.read(member.removesuffix(".pkl") + f"/{key}"))

    def find_class(self, module: str, name: str) -> Any:
        replacements = {
            "OrderedDict": OrderedDict,
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "_rebuild_tensor_v2": lambda *arguments: partial(self._read_array, *arguments[:4]),
        }
        return replacements.get(name, _NUMPY_DTYPES.get(name, _Placeholder))

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def _read_array(self, storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
        _, dtype, key, *_ = storage
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, self._read_storage(key), offset * dtype.itemsize, byte_strides)
