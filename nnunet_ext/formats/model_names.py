"""The name of a model directory in ``nnUNet_results``: ``TRAINER__PLANS__CONFIGURATION``."""

from typing import NamedTuple, Self

_SEPARATOR = "__"


class ModelName(NamedTuple):
    """The three parts of a model's name. A part that the name omits is the empty string."""

    trainer: str
    plans: str = ""
    configuration: str = ""

    @classmethod
    def parse(cls, name: str) -> Self:
        """Split ``TRAINER``, ``TRAINER__PLANS`` or ``TRAINER__PLANS__CONFIGURATION``."""
        return cls(*name.split(_SEPARATOR, 2))

    def __str__(self) -> str:
        return _SEPARATOR.join(filter(None, self))
