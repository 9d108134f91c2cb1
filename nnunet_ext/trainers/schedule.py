"""Optimizer settings, and the learning rate as a function of the global step. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from nnunet_ext.utils.errors import UserError

STEPS_PER_EPOCH = 250
_FINETUNE_WARM_UP, _FINETUNE_FACTOR = 0.1, 0.1

OptimizerName = Literal["SGD", "Adam", "AdamW", "Muon"]
DecayName = Literal["poly", "linear", "cosine", "staircase"]


@dataclass(frozen=True)
class Schedule:
    """An optimizer, and a learning rate that decays over the run, whatever its length.

    Args:
        optimizer: ``"SGD"``, ``"Adam"``, ``"AdamW"`` or ``"Muon"``.
        rate: The peak learning rate.
        decay: ``"poly"`` is nnU-Net's ``(1 - progress) ** 0.9``. ``"linear"`` falls to a hundredth, and ``"cosine"``
            to zero along half a period. ``"staircase"`` is piecewise constant.
        stairs: The number of equal intervals of ``"staircase"``.
        factor: The multiplier from one interval of ``"staircase"`` to the next.
        momentum: The momentum of SGD and Muon, or the first beta of Adam and AdamW, for which 0 selects 0.9.
        nesterov: Whether SGD uses Nesterov momentum. Muon always does.
        weight_decay: An L2 penalty for SGD and Adam, and decoupled weight decay for AdamW and Muon.
        warm_up: The fraction of the run over which the learning rate rises from zero.

    Raises:
        UserError: A field has an invalid value, or one that the other fields would leave without effect.
    """

    optimizer: OptimizerName
    rate: float
    decay: DecayName
    stairs: int = 1
    factor: float = 1.0
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    warm_up: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in {"optimizer": get_args(OptimizerName), "decay": get_args(DecayName)}.items():
            self._validate_field(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        ranges: dict[str, tuple[Callable[[float], bool], str]] = {
            "rate": (lambda value: value > 0, "a number above 0"),
            "stairs": (lambda value: isinstance(value, Integral) and value >= 1, "an integer of at least 1"),
            "factor": (lambda value: value > 0, "a number above 0"),
            "momentum": (lambda value: 0 <= value < 1, "a number in [0, 1)"),
            "weight_decay": (lambda value: value >= 0, "a number of at least 0"),
            "warm_up": (lambda value: 0 <= value <= 1, "a fraction of the run in [0, 1]"),
        }
        for name, (is_in_range, expected) in ranges.items():
            value = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
            self._validate_field(name, is_number and is_in_range(value), expected)
        for name in ("stairs", "factor") if self.decay != "staircase" else ():
            self._validate_field(name, getattr(self, name) == 1, '1 unless decay is "staircase"')
        has_momentum = self.optimizer in ("SGD", "Muon") and self.momentum > 0
        is_valid = self.nesterov is False or (self.nesterov is True and has_momentum)
        self._validate_field("nesterov", is_valid, "False, or True with SGD and a momentum above 0")

    def compute_multiplier(self, step: int, step_count: int, *, finetune: bool = False) -> float:
        """Return the fraction of ``rate`` for the zero-based ``step``. ``finetune`` replaces the warm-up by its own."""
        progress = step / step_count
        decay = {
            "poly": (1 - progress) ** 0.9,
            "linear": 1 - 0.99 * progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "staircase": self.factor ** (step * self.stairs // step_count),
        }[self.decay]
        if finetune:
            return decay * compute_finetune_multiplier(step, step_count)
        return decay * _compute_warm_up(step, self.warm_up * step_count)

    def _validate_field(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise UserError(f"Schedule got {name}={getattr(self, name)!r}, expected {expected}.")


def compute_finetune_multiplier(step: int, step_count: int) -> float:
    """Return the factor of ``_finetune``, which rises to 0.1 over the first tenth of the run."""
    return _FINETUNE_FACTOR * _compute_warm_up(step, _FINETUNE_WARM_UP * step_count)


def _compute_warm_up(step: int, warm_up_steps: float) -> float:
    return min(1, (step + 1) / warm_up_steps) if warm_up_steps else 1


NNUNET_SCHEDULE = Schedule("SGD", 1e-2, "poly", momentum=0.99, nesterov=True, weight_decay=3e-5)
MUON_SCHEDULE = Schedule("Muon", 1e-2, "linear", momentum=0.9, weight_decay=0.05, warm_up=0.03)
