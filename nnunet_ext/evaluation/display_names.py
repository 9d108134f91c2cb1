"""Short titles for table rows, from names such as ``nnUNetTrainerTGUNet_TEM_paper_200steps__nnUNetPlans``."""

from collections.abc import Sequence
from typing import NamedTuple

from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.trainers.name_parser import PREFIX, TrainerName, parse_trainer_name, split_suffixes
from nnunet_ext.trainers.papers import COMPARATOR_TITLES
from nnunet_ext.utils.errors import UserError

UPSTREAM_TITLE = "nnU-Net"


class Titles(NamedTuple):
    """A title for each row, and a sentence on the traits that all rows share and the titles therefore omit."""

    rows: list[str]
    shared: str


def derive_titles(rows: Sequence[ModelName], names: Sequence[str] = ()) -> Titles:
    """Title each row by its network and by the traits that distinguish it. The user's ``names`` take precedence."""
    if names and not (len(set(names)) == len(names) == len(rows) and all(map(str.strip, names))):
        raise UserError(f"names (--names) is {list(names)}, expected {len(rows)} distinct names, one for each row.")
    parsed = [TrainerName("") if row.trainer == PREFIX else parse_trainer_name(row.trainer) for row in rows]
    suffixes = [name or split_suffixes(row.trainer) for name, row in zip(parsed, rows, strict=True)]
    networks = [_get_network_title(name, parsed) if name else s.stem for name, s in zip(parsed, suffixes, strict=True)]
    traits = [[*_list_traits(name), *filter(None, row[1:])] for name, row in zip(suffixes, rows, strict=True)]

    # Default nnU-Net keeps its own plans and schedule, which should not lengthen the title of every other row.
    others = [row for row, network in zip(traits, networks, strict=True) if network != UPSTREAM_TITLE]
    common = [trait for trait in traits[0] if all(trait in row for row in traits)]
    common_to_others = (
        [t for t in others[0] if t not in common and all(t in row for row in others)] if others[1:] else []
    )
    titles = []
    for network, row in zip(networks, traits, strict=True):
        distinct = [trait for trait in row if trait not in common + common_to_others * (network != UPSTREAM_TITLE)]
        if network == UPSTREAM_TITLE and common_to_others and networks.count(network) == 1:
            distinct = [trait for trait in distinct if trait != "nnUNetPlans"]
        titles.append(f"{network} ({', '.join(distinct)})".replace(") (", ", ") if distinct else network)
    sentences = {"All rows": common, f"All but {UPSTREAM_TITLE}": common_to_others}
    shared = " ".join(f"{subject}: {', '.join(items)}." for subject, items in sentences.items() if items)
    return Titles(list(names or (titles if len(set(titles)) == len(titles) else map(str, rows))), shared)


def _get_network_title(parts: TrainerName, table: Sequence[TrainerName | None]) -> str:
    if parts.network in COMPARATOR_TITLES:
        return COMPARATOR_TITLES[parts.network]
    if not (paper := parts.source_paper):
        return f"{UPSTREAM_TITLE} ({parts.network})" if parts.network else UPSTREAM_TITLE
    if parts.variant is None:
        return paper.title
    # A title such as "+ TEM" makes sense only in one paper's table, below that paper's baseline.
    rows = [other for other in table if other and other.source_paper and other.network not in COMPARATOR_TITLES]
    is_ablation_table = {row.network for row in rows} == {parts.network} and rows[0].variant == paper.rows[0]
    return (is_ablation_table and paper.row_titles.get(parts.variant)) or f"{paper.title} {parts.variant}"


def _list_traits(parts: TrainerName) -> list[str]:
    traits = {
        "the paper's training": parts.paper,
        f"loss of {parts.variant}": parts.network in COMPARATOR_TITLES and parts.variant and not parts.paper,
        "Muon": parts.muon,
        f"learning rate {parts.learning_rate}": parts.learning_rate,
        "fine-tuned": parts.finetune,
        "no mirroring": not parts.mirroring,
        f"{parts.length} {parts.unit}": parts.length,
        f"seed {parts.seed}": parts.seed is not None,
    }
    return [trait for trait, applies in traits.items() if applies]
