"""Parses what nnU-Net records in a fold directory: ``training_log_*.txt`` and ``debug.json``. Imports no torch."""

import math
import re
import statistics
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec

from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json

_TIMESTAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?"
_FLOAT = r"(?<![\w.])(?:-?\d+\.\d*(?:e-?\d+)?|-?\d+e-?\d+|nan)"
_TRAINING_DONE, _VALIDATION_DONE = ": Training done", ": Validation complete"
_LOSS_WRAPPERS = ("DeepSupervisionWrapper", "OptimizedModule")
_LOSS_TITLES = {"DC_and_CE_loss": "Dice + cross-entropy", "DC_and_BCE_loss": "Dice + binary cross-entropy"}


class Epoch(NamedTuple):
    """``pseudo_dice`` is the mean over the labels that the validation patches contained."""

    training_loss: float
    pseudo_dice: float
    seconds: float


class DebugInfo(msgspec.Struct, frozen=True):
    """The trainer attributes in ``debug.json``, where nnU-Net stores each as a string. Missing ones are empty."""

    num_epochs: int = 0
    num_iterations_per_epoch: int = 0
    initial_lr: str = ""
    optimizer: str = ""
    loss: str = ""
    inference_allowed_mirroring_axes: str = ""
    device: str = ""
    gpu_name: str = ""
    torch_version: str = ""

    @property
    def loss_title(self) -> str:
        """The loss in words if it is nnU-Net's default, and otherwise its class name."""
        name = next((name for name in re.findall(r"(\w+)\(", self.loss) if name not in _LOSS_WRAPPERS), "")
        return _LOSS_TITLES.get(name, name)


def read_debug_info(fold_directory: Path) -> DebugInfo:
    path = fold_directory / "debug.json"
    try:
        return msgspec.convert(read_json(path) if path.exists() else {}, DebugInfo, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is invalid: {error}. Restore it, or delete it.") from error


class TrainingLog:
    """The logs of all runs of a fold, ordered by the timestamps of their lines."""

    def __init__(self, fold_directory: Path) -> None:
        paths = fold_directory.glob("training_log_*.txt")  # The numbers in these names are not padded.
        texts = (path.read_text(encoding="utf-8", errors="replace") for path in paths)
        self._texts = sorted(texts, key=lambda text: re.findall(_TIMESTAMP, text)[:1])

    @property
    def epochs(self) -> dict[int, Epoch]:
        """The finished epochs by index. One that was repeated after resuming counts once."""
        epochs = {}
        for log in self._texts:
            _, *parts = re.split(rf"^(?:{_TIMESTAMP}: )?Epoch (\d+)\b", log, flags=re.MULTILINE)
            for index, text in zip(parts[::2], parts[1::2], strict=True):
                loss, dice, seconds = (_parse_floats(text, key) for key in ("train_loss", "Pseudo dice", "Epoch time:"))
                if loss and seconds:
                    mean_dice = statistics.fmean([value for value in dice if value >= 0] or [math.nan])
                    epochs[int(index)] = Epoch(loss[0], mean_dice, seconds[0])
        return dict(sorted(epochs.items()))

    @property
    def seconds_per_case(self) -> float | None:
        """The median interval between the starts of two validation cases, which excludes start-up costs."""
        last = next((text for text in reversed(self._texts) if _VALIDATION_DONE in text), "")
        starts = map(datetime.fromisoformat, re.findall(rf"^({_TIMESTAMP}): predicting ", last, re.MULTILINE))
        intervals = [(end - start).total_seconds() for start, end in pairwise(starts)]
        return statistics.median(intervals) if intervals else None

    @property
    def is_validation_pending(self) -> bool:
        """Whether a training has finished since the last complete validation."""
        text = "".join(self._texts)
        return text.rfind(_TRAINING_DONE) > text.rfind(_VALIDATION_DONE)


def _parse_floats(text: str, key: str) -> list[float]:
    line = re.search(rf": {key} (.*)", text)
    return [float(number) for number in re.findall(_FLOAT, line[1])] if line else []
