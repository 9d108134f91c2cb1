"""The settings of a prediction. This module imports nothing heavy, since commands load it for ``--help``."""

from dataclasses import dataclass

from nnunet_ext.utils.errors import UserError

AS_STORED = "stored"


@dataclass(frozen=True)
class Settings:
    """How to predict. The defaults are nnU-Net's.

    Args:
        step_size: The distance between adjacent tiles, as a fraction of a tile above 0 and up to 1.
        mirror: Average over the mirrorings that the model was trained with.
        fast: Do not mirror, and run overlapping tiles only where a first pass finds or suspects foreground.
        device: ``"cpu"``, ``"cuda"`` or ``"mps"``. By default the fastest one that is available.
        sums_on_device: Resample and accumulate on the device of the network. Otherwise the CPU does that.
        save_probabilities: Also write the probabilities, as ``nnUNetv2_ensemble`` reads them.
        model_postprocessing: Apply the post-processing that nnU-Net determined for the model, if any.
        largest_component: Keep only the largest connected component of all labels together.
        fill_holes: Fill holes of up to 50,000 pixels in each slice.
        check_hounsfield: Reject a scan whose intensity scale or modality differs from the model's training data.
        orientation: The orientation of the training files, such as ``"RAS"``, in place of the recorded one.
            ``"stored"`` reorients no scan.

    Raises:
        UserError: ``step_size`` or ``orientation`` is invalid.
    """

    step_size: float = 0.5
    mirror: bool = True
    fast: bool = False
    device: str | None = None
    sums_on_device: bool = True
    save_probabilities: bool = False
    model_postprocessing: bool = True
    largest_component: bool = False
    fill_holes: bool = False
    check_hounsfield: bool = True
    orientation: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.step_size <= 1:
            raise UserError(f"The step size must satisfy 0 < step_size <= 1, got {self.step_size}.")
        if self.orientation not in (None, AS_STORED):
            from nnunet_ext.imaging.geometry import is_orientation

            if not is_orientation(str(self.orientation)):
                raise UserError(
                    f"There is no orientation {self.orientation}: expected a code such as RAS, or {AS_STORED}."
                )
