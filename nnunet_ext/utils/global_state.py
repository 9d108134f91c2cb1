"""Process-wide state, which a call changes only while it runs."""

import logging
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

_lock, _exit_stack = threading.Lock(), ExitStack()
_holder_count = 0


@contextmanager
def override_mapping_item(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    """Set an entry of ``os.environ`` or ``sys.modules``, and restore the previous one on exit."""
    before = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        mapping.pop(key, None)
        mapping.update(before)


@contextmanager
def suppress_dicom_warnings() -> Iterator[None]:
    """Suppress pydicom's log and the warnings of the DICOM libraries, which quote values such as names.

    These settings are shared by all threads, so the first to enter changes them and the last to leave restores them.
    """
    global _holder_count
    with _lock:
        if not _holder_count:
            _exit_stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"(pydicom|highdicom|nnunet_ext\.imaging\.dicom)")
            logger = logging.getLogger("pydicom")
            _exit_stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        _holder_count += 1
    try:
        yield
    finally:
        with _lock:
            _holder_count -= 1
            if not _holder_count:
                _exit_stack.close()
