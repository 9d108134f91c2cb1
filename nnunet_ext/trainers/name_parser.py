"""The grammar of trainer names. Imports no torch."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import product

from nnunet_ext.trainers.papers import COMPARATORS, PAPERS, Paper
from nnunet_ext.trainers.schedule import STEPS_PER_EPOCH

PREFIX = "nnUNetTrainer"
_PAPERS_BY_NAME = {paper.name: paper for paper in PAPERS.values()}
NETWORKS = ("Fast", *_PAPERS_BY_NAME)
MAIN_TRAINERS = tuple(PREFIX + network for network in NETWORKS)
GRAMMAR = (
    f"{PREFIX}<Network>[_<variant>][_paper][_Muon][_lr<X>][_finetune][_NoMirroring][_<N>epochs|_<N>steps][_seed<N>]"
)
_MAX_NAME_LENGTH = 200
_STEM_PATTERN = re.compile(rf"{PREFIX}(?P<network>[A-Za-z0-9]*)(?:_(?P<variant>[A-Za-z0-9]+))??(?P<paper>_paper)?")
# A learning rate has one spelling and no decimal point, because pickle splits a class name at each dot.
_SUFFIX_PATTERN = re.compile(
    r"(?P<muon>_Muon)?(?:_lr(?P<learning_rate>(?:[1-9][0-9]{0,2})?[1-9]e-[1-9]))?(?P<finetune>_finetune)?"
    r"(?P<no_mirroring>_NoMirroring)?(?:_(?P<length>[1-9][0-9]{0,8})(?P<unit>epochs|steps))?"
    r"(?:_seed(?P<seed>0|[1-9][0-9]{0,17}))?"
)


@dataclass(frozen=True)
class TrainerName:
    """The parts of a trainer name, which ``str()`` joins again.

    ``network`` is empty for the upstream baseline. For a third-party trainer, ``prefix + network`` is its class name.
    ``learning_rate`` is spelled as in the name, such as ``"3e-4"``.
    """

    network: str
    variant: str | None = None
    paper: bool = False
    muon: bool = False
    finetune: bool = False
    mirroring: bool = True
    length: int | None = None
    unit: str = "steps"
    seed: int | None = None
    learning_rate: str | None = None
    prefix: str = PREFIX

    @property
    def source_paper(self) -> Paper | None:
        """The paper of the network. A comparator's variant names the paper whose loss and schedule it uses."""
        return _PAPERS_BY_NAME.get(self.variant or "" if self.network in COMPARATORS else self.network)

    @property
    def steps(self) -> int | None:
        """The step count of training, if the name or the paper that it refers to sets one."""
        if self.length is not None:
            return self.length * (STEPS_PER_EPOCH if self.unit == "epochs" else 1)
        return self.source_paper.steps if self.paper and self.source_paper else None

    @property
    def stem(self) -> str:
        """The name without the suffixes that any trainer accepts. A variant and ``_paper`` belong to it."""
        return "_".join(filter(None, [self.prefix + self.network, self.variant, "paper" * self.paper]))

    def __str__(self) -> str:
        suffixes = {
            "Muon": self.muon,
            f"lr{self.learning_rate}": self.learning_rate is not None,
            "finetune": self.finetune,
            "NoMirroring": not self.mirroring,
            f"{self.length}{self.unit}": self.length is not None,
            f"seed{self.seed}": self.seed is not None,
        }
        return "_".join([self.stem, *(suffix for suffix, is_set in suffixes.items() if is_set)])


def iterate_suffix_splits(name: str) -> Iterator[TrainerName]:
    """Yield every split of ``name`` into a class name and valid suffixes, from the shortest class name to ``name``."""
    for index in [*(match.start() for match in re.finditer("(?<=.)_", name)), len(name)]:
        if match := _SUFFIX_PATTERN.fullmatch(name, index):
            prefix = PREFIX if name.startswith(PREFIX) else ""
            yield TrainerName(
                name[len(prefix) : index],
                muon=bool(match["muon"]),
                finetune=bool(match["finetune"]),
                mirroring=not match["no_mirroring"],
                length=int(match["length"]) if match["length"] else None,
                unit=match["unit"] or "steps",
                seed=int(match["seed"]) if match["seed"] else None,
                learning_rate=match["learning_rate"],
                prefix=prefix,
            )


def split_suffixes(name: str) -> TrainerName:
    """Parse the name of any trainer: nnunet-ext's, nnU-Net's or a user's. Change its suffixes with ``replace``."""
    return parse_trainer_name(name) or next(iterate_suffix_splits(name))


def parse_trainer_name(name: str) -> TrainerName | None:
    """Parse the name of a trainer that nnunet-ext defines, and return None for any other name."""
    parsed = next(iterate_suffix_splits(name))
    if not (match := _STEM_PATTERN.fullmatch(parsed.stem)):
        return None
    parsed = replace(parsed, network=match["network"], variant=match["variant"], paper=bool(match["paper"]))
    if parsed.network in (*NETWORKS, *COMPARATORS):
        has_valid_variant = parsed.variant in (None, *list_variants(parsed.network))
        return parsed if has_valid_variant and (parsed.source_paper or not parsed.paper) else None
    return parsed if parsed.stem == PREFIX != name and not parsed.muon else None


def list_variants(network: str) -> list[str]:
    if network in COMPARATORS:
        return list(_PAPERS_BY_NAME)
    return list(_PAPERS_BY_NAME[network].variants) if network in _PAPERS_BY_NAME else []


def suggest_trainer_names(name: str) -> list[str]:
    """Return up to three valid names that a mistyped ``name`` may mean, and none if it resembles no plugin trainer."""
    if not name.lower().startswith(PREFIX.lower()) or len(name) > _MAX_NAME_LENGTH:
        return []
    learning_rate = None
    if match := re.search(r"_lr_?([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)", name, re.IGNORECASE):
        _, digits, exponent = Decimal(match[1]).normalize().as_tuple()
        learning_rate = f"{''.join(map(str, digits))}e{exponent}"
        name = name.replace(match[0], "")
    head, *parts = re.split(r"[_-]", name[len(PREFIX) :].lower())
    # Comparators are excluded, because third-party trainers are often named after one.
    networks = [network for network in NETWORKS if _is_typo(head, network.lower())]
    seed = _search_integer(r"seed_?([0-9]{1,9})", name)
    length = _search_integer(r"(?<!seed)_([0-9]{1,9})", name)
    if not head:
        if not (_are_plugin_suffixes(parts) if parts else learning_rate):
            return []
        networks = ["Fast" if "muon" in parts else ""]  # The baseline has no _Muon, and Fast has the same network.
    candidates = [
        TrainerName(network, variant, paper, muon, finetune, mirroring, length, unit, seed)
        for network in networks
        for variant in (None, *list_variants(network))
        for paper, muon, finetune, mirroring in product((False, True), repeat=4)
        for unit in (("epochs", "steps") if length else ("steps",))
    ]

    def compute_distance(candidate: TrainerName) -> tuple[float, str]:
        other_head, *other_parts = str(candidate)[len(PREFIX) :].lower().split("_")
        similarity = _compute_similarity("_".join([head, *sorted(parts)]), "_".join([other_head, *sorted(other_parts)]))
        return -similarity, str(candidate)

    names = (str(replace(parsed, learning_rate=learning_rate)) for parsed in sorted(candidates, key=compute_distance))
    return list(filter(parse_trainer_name, names))[:3]


def _is_typo(typed: str, network: str) -> bool:
    """Letters after a complete network name, as in ``FastKAN``, name another network unless they spell a suffix."""
    if typed.startswith(network):
        return typed == network or _are_plugin_suffixes([typed.removeprefix(network)], "epochs", "paper", "nomirroring")
    return _compute_similarity(typed, network) > 0.7


def _are_plugin_suffixes(parts: list[str], *extra_suffixes: str) -> bool:
    """Whether all ``parts`` resemble a suffix, and one resembles a suffix that nnU-Net and its forks do not use."""
    tokens = list(filter(None, (re.sub(r"\d", "", part) for part in parts)))
    plugin_suffixes = ("steps", "seed", "muon", "finetune", *extra_suffixes)
    matches = [
        difflib.get_close_matches(token, [*plugin_suffixes, "epochs", "nomirroring"], 1, 0.8) for token in tokens
    ]
    return all(matches) and any(match[0] in plugin_suffixes for match in matches)


def _search_integer(pattern: str, name: str) -> int | None:
    match = re.search(pattern, name, re.IGNORECASE)
    return int(match[1]) if match else None


def _compute_similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()
