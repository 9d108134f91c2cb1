"""The settings that ``evaluate`` and ``benchmark`` share. Imports nothing heavy, so that ``--help`` can use it."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.parallel import resolve_thread_count


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = True
    max_difference: float = 1.0


# The metrics that a significance test can use: each has a value for every case, and a better direction.
METRICS = {
    "dice": Metric("Dice"),
    "iou": Metric("IoU"),
    "precision": Metric("Precision"),
    "recall": Metric("Recall"),
    "kappa": Metric("Kappa", max_difference=2.0),
    "surface_dice": Metric("Surface Dice"),
    "assd": Metric("ASSD (mm)", False, math.inf),
    "rmsd": Metric("RMSD (mm)", False, math.inf),
    "hd95": Metric("HD95 (mm)", False, math.inf),
    "mssd": Metric("MSSD (mm)", False, math.inf),
}


class Column(NamedTuple):
    """A column of the score tables. The score with the highest ``ranking_key`` is the best."""

    title: str
    digits: int = 3
    ranking_key: Callable[[float], float] = operator.pos


COLUMNS = {
    **{key: Column(m.title) if m.higher_is_better else Column(m.title, 2, operator.neg) for key, m in METRICS.items()},
    "global_dice": Column("Global Dice"),
    "voe": Column("VOE", ranking_key=operator.neg),
    "rvd": Column("RVD", ranking_key=lambda difference: -abs(difference)),
    "mean_iou": Column("Mean IoU"),
    "mean_pixel_accuracy": Column("Mean pixel accuracy"),
}
DEFAULT_COLUMNS = ("dice", "iou", "precision", "recall", "surface_dice", "assd", "hd95")


@dataclass(frozen=True)
class ReportSettings:
    metric: str = "dice"  # of the significance tests
    tolerance: float = 2.0  # of surface Dice, in millimeters
    threads: int | None = None  # cases in memory at a time
    organs: Sequence[str] | None = None  # overrides the rule of ``resolve_organs``

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise UserError(f"metric (--metric) is {self.metric!r}, expected one of {', '.join(METRICS)}.")
        if not 0 <= self.tolerance < math.inf:
            raise UserError(f"tolerance (--tolerance) is {self.tolerance}, expected 0 or more millimeters.")
        resolve_thread_count(self.threads)
