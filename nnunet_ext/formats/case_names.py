"""How nnU-Net names a case's files: ``CASE`` for its mask, and ``CASE_0000``, ``CASE_0001`` for its channels."""

import re
import unicodedata


def normalize_case_name(name: str) -> str:
    """Return ``name`` in Unicode NFC for comparisons, since macOS and Windows encode accents differently."""
    return unicodedata.normalize("NFC", name)


def format_channel_stem(case: str, channel: int) -> str:
    return f"{case}_{channel:04d}"


def split_channel(stem: str) -> tuple[str, int | None]:
    """Return the case and channel index in a file name without its extension, or ``stem`` and None if it has none."""
    match = re.fullmatch(r"(.+)_(\d{4})", stem, re.DOTALL)
    return (match[1], int(match[2])) if match else (stem, None)
