"""The constraints that a user may put on new plans. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nnunet_ext.utils.errors import UserError

FLAGS = {
    "planner": "-pl",
    "spacing": "-overwrite_target_spacing",
    "gigabytes": "-gpu_memory_target",
    "trainer": "--for",
    "patch": "--patch",
    "batch": "--batch",
    "width": "--width",
}
_LIMITS = {"spacing": 1e4, "gigabytes": 1e4, "patch": 8192, "batch": 65536, "width": 512}


@dataclass(frozen=True)
class Budget:
    """Constraints on new plans. A field that is None is chosen by nnU-Net's planner, or by the recipe.

    Args:
        planner: The name of one of nnU-Net's planners, such as ``"nnUNetPlannerResEncM"`` (``-pl``).
        spacing: The target spacing in mm along (z, y, x) as the images are read, or along (y, x) to keep the slices
            (``-overwrite_target_spacing``).
        gigabytes: The GPU memory to plan for (``-gpu_memory_target``).
        trainer: The name of a trainer. The batch size, and then the patch size, shrink until its estimated memory fits
            into ``gigabytes`` (``--for``).
        patch: The patch size in voxels along the axes of the plans, slice axis first. Two sizes select ``2d``
            (``--patch``).
        batch: The batch size (``--batch``).
        width: The channels of the first stage. Each further stage doubles them, up to nnU-Net's limit (``--width``).

    Raises:
        UserError: If a value is not positive or exceeds its limit, or if ``trainer`` is set without ``gigabytes``.
    """

    planner: str | None = None
    spacing: Sequence[float] | None = None
    gigabytes: float | None = None
    trainer: str | None = None
    patch: Sequence[int] | None = None
    batch: int | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        for field, value in self.to_dict().items():
            if isinstance(value, list) and len(value) not in (2, 3):
                raise UserError(f"{field} ({FLAGS[field]}) has {len(value)} values, expected three, or two in 2D.")
            for number in (value if isinstance(value, list) else [value]) if field in _LIMITS else []:
                if not 0 < number <= _LIMITS[field]:
                    raise UserError(
                        f"{field} ({FLAGS[field]}) is {number:g}, expected above 0 and up to {_LIMITS[field]:g}."
                    )
        if self.trainer and not self.gigabytes:
            raise UserError(f"trainer (--for) is {self.trainer}, which requires gigabytes (-gpu_memory_target).")
        if self.patch and math.prod(self.patch) >= 2**31:
            raise UserError(f"patch (--patch) is {list(self.patch)}, expected fewer than 2^31 voxels.")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, as the plans record them."""
        fields = {field: value for field, value in asdict(self).items() if value is not None}
        return {field: list(value) if field in ("spacing", "patch") else value for field, value in fields.items()}

    def to_argv(self) -> list[str]:
        """Return the same constraints as arguments of ``nnunet-ext preprocess``."""
        argv = []
        for field, value in self.to_dict().items():
            argv += [FLAGS[field], *map(str, value if isinstance(value, list) else [value])]
        return argv
