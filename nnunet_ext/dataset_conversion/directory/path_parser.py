"""Parsing of a file's path in a user's cohort: whether it is a scan or a mask, and its case, channel and subset."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

_MASK_TOKEN = re.compile(r"(mask|label|seg|segmentation|annotation)s?|labels(tr|ts|va)|gt|truth|groundtruth")
_SCAN_TOKEN = re.compile(r"(image|img|scan|volume)s?|images(tr|ts|va)|imaging|ct|mri?")
_FORMAT_TOKEN = re.compile(r"dicom|dcm|nifti|nii|nrrd|zip|derivatives")
TEST_SET_PATTERN = r"test(ing)?(set|data|cases?|images?|labels?)?|(images|labels)ts|h[eo]ld ?out"


@dataclass(frozen=True)
class ParsedPath:
    """The tokens of each path component, without those that only denote a role, format or channel."""

    parts: tuple[tuple[str, ...], ...]
    is_mask: bool | None  # None if no token denotes a role
    channel: int | None
    is_test: bool

    @classmethod
    def parse(cls, components: Sequence[str], channels: Sequence[str]) -> Self:
        """Parse a relative path. The last component with a role determines it, so ``labels/x_image`` is a scan."""
        channel_tokens = [[token.casefold() for token in split_tokens(channel)] for channel in channels]
        parts: list[tuple[str, ...]] = []
        is_mask = channel = None
        for component in components:
            tokens = split_tokens(component)
            for index, expected in sorted(enumerate(channel_tokens), key=lambda pair: -len(pair[1])):
                if (start := _find_sublist(expected, tokens)) is not None:
                    channel, tokens = index, tokens[:start] + tokens[start + len(expected) :]
                    break
            if any(_MASK_TOKEN.fullmatch(token.casefold()) for token in tokens):
                is_mask = True
            elif any(_SCAN_TOKEN.fullmatch(token.casefold()) for token in tokens):
                is_mask = False
            tokens = [token for token in tokens if not _is_generic(token)]
            for parent in parts:
                if join_tokens(tokens[: len(parent)]) == join_tokens(parent):  # as in p1/p1_seg
                    tokens = tokens[len(parent) :]
            if tokens:
                parts.append(tuple(tokens))
        is_test = re.search(rf"\b({TEST_SET_PATTERN})\d*\b", join_tokens(split_tokens("/".join(components))))
        return cls(tuple(parts), is_mask, channel, bool(is_test))

    @property
    def tokens(self) -> list[str]:
        return [token for part in self.parts for token in part]

    @property
    def key(self) -> str:
        return join_tokens(self.tokens)

    @property
    def parent_keys(self) -> list[str]:
        return [replace(self, parts=self.parts[:depth]).key for depth in range(len(self.parts))]

    def split_channel_suffix(self) -> "ParsedPath | None":
        """Return the path interpreted as nnU-Net's ``CASE_0000``, or None if it has no such suffix."""
        if len(self.tokens) < 2 or not re.fullmatch(r"\d{4}", self.tokens[-1]):
            return None
        parts = (*self.parts[:-1], self.parts[-1][:-1])
        return replace(self, parts=tuple(part for part in parts if part), channel=int(self.tokens[-1]))


def split_tokens(text: str) -> list[str]:
    """Split ``text`` at every character that is not a letter, digit or accent."""
    characters = [character if unicodedata.category(character)[0] in "LMN" else " " for character in text]
    return unicodedata.normalize("NFC", "".join(characters)).split()


def join_tokens(tokens: Sequence[str]) -> str:
    """Return a case-insensitive key of ``tokens``."""
    return " ".join(tokens).casefold()


def _is_generic(token: str) -> bool:
    return any(pattern.fullmatch(token.casefold()) for pattern in (_MASK_TOKEN, _SCAN_TOKEN, _FORMAT_TOKEN))


def _find_sublist(expected: list[str], tokens: list[str]) -> int | None:
    casefolded = [token.casefold() for token in tokens]
    starts = range(len(tokens) - len(expected) + 1)
    return next((start for start in starts if casefolded[start : start + len(expected)] == expected), None)
