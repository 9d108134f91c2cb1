"""What a lesion is, which labels are organs, and which lesions are inside each organ.

``predict``, ``measure`` and ``evaluate`` share these definitions. Throughout, ``structures`` maps the name of each
label or region to its mask values.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import cc3d
import msgspec
import numpy as np

from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.utils.errors import UserError, format_truncated_list

CONNECTIVITY_TEXT = "26-connected (8-connected in 2D)"
MIN_CONTACT_FRACTION = 0.25  # of a label's surface; low enough for a tumor that protrudes from its organ
MIN_ORGAN_PRESENCE = 0.5
MAX_ORGAN_SIZE_RATIO = 4  # of the 90th to the 10th percentile
MIN_MASK_COUNT = 5  # for a size ratio

_LESION_WORD = re.compile(
    r"(tumo|lesion|nodule|cancer|metasta|neoplas|o?edema|necro|infarct|stroke|ha?emorrhag|polyp|plaque|aneurysm).*"
    r"|.+omas?|cysts?|mass(es)?|mets?|gtv.?"
)
_ORGAN_WORD = re.compile(
    r"(liver|lung|kidney|spleen|pancreas|gallbladder|bladder|prostate|heart|brain|stomach|o?esophagus|trachea|colon"
    r"|duodenum|bowel|rectum|uterus|adrenal|thyroid|aorta|vein|artery|vessel|atrium|ventricle|myocardium|hippocampus"
    r"|breast|bone|vertebrae?|rib|femur|muscle|organ)s?"
)
_QUALIFIER_WORD = re.compile(r"left|right|upper|middle|lower|lobe|gland|whole|urinary|small|hepatic|portal|.")

Structures = Mapping[str, Sequence[int]]
MaskStatistics = dict[str, tuple[float | None, str | None]]
"""For each structure in one mask: its size (None if the mask is sparsely annotated), and the structure around it."""
OrganMap = dict[str, list[str]]
"""For each organ, the lesion labels inside it. A label that is not a key is a lesion label."""


class LabelProfile(msgspec.Struct, frozen=True):
    """The statistics of one label over a set of masks. They identify no case.

    Attributes:
        presence: The fraction of masks that contain the label.
        size_ratio: The 90th over the 10th percentile of its size, or None for fewer than ``MIN_MASK_COUNT`` sizes.
        host: The label that usually surrounds it, if any.
    """

    presence: float
    size_ratio: float | None = None
    host: str | None = None


LabelProfiles = dict[str, LabelProfile]


def label_components(mask: np.ndarray) -> np.ndarray:
    """Number the components of a 2D or 3D boolean mask from 1. Voxels that share a corner are connected."""
    # cc3d's path for boolean arrays mislabels or rejects some arrays with an axis of length 1.
    return cc3d.connected_components(np.ascontiguousarray(mask).view(np.uint8), connectivity=3**mask.ndim - 1)


def compute_mask_statistics(
    mask: np.ndarray, structures: Structures, voxel_size: float = 1.0, ignore: int | None = None
) -> MaskStatistics:
    """Measure each structure of a 2D or 3D label mask, in which values up to 0 are background.

    Sizes are in the unit of ``voxel_size``. Voxels with the value ``ignore`` do not count toward any surface.
    """
    if not (box := find_bounding_box(mask if mask.dtype.kind == "u" else mask > 0)):
        return {}
    # The margin closes the surfaces, except across a single slice, which is a 2D image.
    cropped = np.pad(np.maximum(mask[box], 0), [(int(length > 1),) * 2 for length in mask.shape])
    values, voxel_counts = count_values(cropped)
    faces = _count_shared_faces(cropped, values) * (values != ignore)
    members = {name: found for name in structures if (found := np.isin(values, structures[name])).any()}
    sizes = {name: int(voxel_counts[inside].sum()) for name, inside in members.items()}
    contacts = {name: faces[inside].sum(axis=0) * ~inside for name, inside in members.items()}
    surfaces = {name: int(contact.sum()) for name, contact in contacts.items()}

    def find_host(name: str) -> str | None:
        if regions := [other for other in members if set(structures[name]) < set(structures[other])]:
            return min(regions, key=lambda region: len(structures[region]))
        larger = [other for other in members if surfaces[other] > surfaces[name]]
        shared = {other: int(contacts[name][members[other]].sum()) for other in larger}
        host = max(shared, key=shared.__getitem__, default=None)
        return host if host and shared[host] >= max(1, MIN_CONTACT_FRACTION * surfaces[name]) else None

    is_sparse = ignore is not None and ignore in values
    return {name: (None if is_sparse else size * float(voxel_size), find_host(name)) for name, size in sizes.items()}


def pool_mask_statistics(statistics: Iterable[MaskStatistics]) -> LabelProfiles:
    """Summarize the results of ``compute_mask_statistics`` for several masks."""
    masks, profiles = list(statistics), {}
    for name in dict.fromkeys(name for mask in masks for name in mask):
        entries = [mask[name] for mask in masks if name in mask]
        sizes = [size for size, _ in entries if size]
        ratio = float(np.divide(*np.percentile(sizes, [90, 10]))) if len(sizes) >= MIN_MASK_COUNT else None
        hosts = Counter(host for _, host in entries if host).most_common(1)
        host = next((host for host, count in hosts if 3 * count >= len(entries)), None)
        profiles[name] = LabelProfile(len(entries) / len(masks), ratio, host)
    return profiles


def resolve_organs(
    structures: Structures,
    recorded: LabelProfiles | None = None,
    observed: LabelProfiles | None = None,
    organs: Sequence[str] | None = None,
) -> OrganMap:
    """Decide which labels are organs, and which lesion labels are inside each.

    An unambiguous name, such as ``liver`` or ``tumor``, decides first. Any other label is an organ if it surrounds
    another label, or if it is in most masks and varies little in size.

    Args:
        structures: The mask values of each label or region.
        recorded: The profiles of the training masks, which take precedence.
        observed: The profiles of the masks at hand.
        organs: Overrides the rule. Each entry is ``ORGAN``, or ``ORGAN:LESION,...`` to set the lesions inside it too.

    Raises:
        UserError: If ``organs`` names a label that is not in ``structures``, or uses one as organ and as lesion.
    """
    recorded, observed = recorded or {}, observed or {}
    hosts = {name: p.host for name, p in (*observed.items(), *recorded.items()) if p.host in structures}
    profiles, requested = observed | recorded, dict(_parse_organ(entry, structures) for entry in organs or ())
    if organs is None:
        requested = {name: None for name in structures if _is_organ(name, profiles.get(name), name in hosts.values())}
    if conflicts := [name for inside in requested.values() for name in inside or () if name in requested]:
        raise UserError(f"organs (--organs) lists {conflicts[0]!r} as an organ and as a lesion. Remove one of them.")

    def find_organ(name: str | None) -> str | None:
        for _ in structures:  # A lesion may be inside another one. The bound ends a cycle.
            name = name if name is None or name in requested else hosts.get(name)
        return name

    lesions = [name for name in structures if name not in requested]
    return {
        organ: [name for name in lesions if find_organ(name) == organ or set(structures[name]) < set(structures[organ])]
        if inside is None
        else inside
        for organ, inside in requested.items()
    }


def get_organ_values(structures: Structures, organ_map: OrganMap, name: str) -> tuple[int, ...]:
    """Return the mask values of the organ ``name`` together with those of the lesions inside it."""
    return tuple(sorted({value for member in (name, *organ_map[name]) for value in structures[member]}))


def _is_organ(name: str, profile: LabelProfile | None, is_host: bool) -> bool:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if any(map(_LESION_WORD.fullmatch, words)):
        return False
    nouns = [word for word in words if not _QUALIFIER_WORD.fullmatch(word)]
    if is_host or (nouns and all(map(_ORGAN_WORD.fullmatch, nouns))):
        return True
    if profile is None or profile.size_ratio is None:
        return False
    return profile.presence >= MIN_ORGAN_PRESENCE and profile.size_ratio < MAX_ORGAN_SIZE_RATIO


def _parse_organ(entry: str, structures: Structures) -> tuple[str, list[str] | None]:
    """Split an entry of ``organs``. A label is given by its name or by its value."""
    names = {str(values[0]): name for name, values in structures.items() if len(values) == 1}
    names |= {name.casefold(): name for name in structures} | {name: name for name in structures}
    organ, separator, inside = (entry, "", "") if entry in names else entry.partition(":")
    given = [organ.strip(), *filter(None, map(str.strip, [inside] if inside in names else inside.split(",")))]
    if unknown := [name for name in given if name not in names and name.casefold() not in names]:
        labels = format_truncated_list(structures, 20)
        raise UserError(f"organs (--organs) names {unknown[0]!r}, expected one of the labels {labels}.")
    first, *rest = (names.get(name) or names[name.casefold()] for name in given)
    return first, rest if separator else None


def count_values(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values and their voxel counts, from runs, which are far fewer than voxels."""
    flat = mask.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    values, indices = np.unique(flat[starts], return_inverse=True)
    return values, np.bincount(indices, np.diff(starts, append=flat.size))


def _count_shared_faces(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the symmetric (values, values) matrix of the voxel faces that separate two different values."""
    counts = np.zeros(len(values) ** 2, np.int64)
    for axis in range(mask.ndim):
        before, after = (mask[(slice(None),) * axis + (part,)] for part in (slice(-1), slice(1, None)))
        differs = before != after
        rows, columns = np.searchsorted(values, before[differs]), np.searchsorted(values, after[differs])
        counts += np.bincount(rows * len(values) + columns, minlength=len(counts))
    matrix = counts.reshape(len(values), -1)
    return matrix + matrix.T
