"""Parsing of the nodule contours that LIDC-IDRI's radiologists drew (Armato et al. 2011), from its XML download."""

from collections.abc import Collection, Iterable
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.utils.errors import UserError

MAX_XML_BYTES = 16 * 2**20
MAX_TAGS = 1_000_000
MAX_POINTS = 5_000  # per contour


class Contour(NamedTuple):
    z: float  # world millimeters
    points: np.ndarray  # (points, 2): the column and row in the DICOM slice
    is_included: bool  # False for a hole


Nodule = list[Contour]
ReadingSession = list[Nodule]  # the nodules that one radiologist drew in one scan


def read_sessions(entries: Iterable[FileEntry], series_uids: Collection[str]) -> dict[str, list[ReadingSession]]:
    """Return the sessions of each of ``series_uids`` that has any. Of several files, a correction takes precedence."""
    files = [entry for entry in entries if entry.name.lower().endswith(".xml")]
    sessions: dict[str, list[ReadingSession]] = {}
    for entry in sorted(files, key=lambda entry: "correction" not in entry.name.lower()):
        try:
            root = _parse_xml(entry)
            # Chest X-ray files mention the same series under another root element.
            if root.tag.rpartition("}")[2] == "LidcReadMessage":
                prefix = root.tag.removesuffix("LidcReadMessage")
                uid = root.findtext(f"{prefix}ResponseHeader/{prefix}SeriesInstanceUid", "").strip()
                if uid in series_uids and uid not in sessions:
                    sessions[uid] = [_parse_session(item, prefix) for item in root.findall(f"{prefix}readingSession")]
        except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
            raise UserError(f"{entry} is not an LIDC annotation file: {error}. Download it again.") from error
    return sessions


def _parse_xml(entry: FileEntry) -> ElementTree.Element:
    data = entry.read_bytes(MAX_XML_BYTES)
    if data.count(b"<") > MAX_TAGS:
        raise ValueError(f"it exceeds the limit of {MAX_TAGS:,} tags")
    if b"<!DOCTYPE" in data.replace(b"\0", b""):  # Without one, no entity can expand.
        raise ValueError("it has a DOCTYPE")
    return ElementTree.XML(data)


def _parse_session(session: ElementTree.Element, prefix: str) -> ReadingSession:
    nodules = [
        [_parse_contour(roi, prefix) for roi in nodule.findall(f"{prefix}roi")]
        for nodule in session.findall(f"{prefix}unblindedReadNodule")
    ]
    # A single point marks a finding under 3 mm.
    nodules = [[contour for contour in nodule if len(contour.points) > 2] for nodule in nodules]
    return [nodule for nodule in nodules if any(contour.is_included for contour in nodule)]


def _parse_contour(roi: ElementTree.Element, prefix: str) -> Contour:
    edges = roi.findall(f"{prefix}edgeMap")
    if len(edges) > MAX_POINTS:
        raise ValueError(f"a contour exceeds the limit of {MAX_POINTS:,} points")
    z = float(roi.findtext(f"{prefix}imageZposition", ""))
    inclusion = roi.findtext(f"{prefix}inclusion", "TRUE").strip().upper()
    if not abs(z) < 10_000 or inclusion not in ("TRUE", "FALSE"):
        raise ValueError("a contour has no valid imageZposition or inclusion")
    points = [(int(edge.findtext(f"{prefix}xCoord", "")), int(edge.findtext(f"{prefix}yCoord", ""))) for edge in edges]
    return Contour(z, np.array(points, np.int16), inclusion == "TRUE")
