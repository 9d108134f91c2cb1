"""A model of the liver plan for predict.py, trained for minutes on one liver scan.

    python measurements/predict_liver_model.py WORK [cuda]

WORK gets model/ with five folds, scan/, and crop/, a part of the scan that is one tile. The model is fitted to that
scan alone: it serves to compare two ways of running a network that really segments. To save time it is trained at a
quarter of the plan's width, and then widened to the plan's network, so that it costs what any model of that plan costs.
"""

import copy
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from inputs import load_liver_case
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from predict_small_model import write_model

from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.datasets.case_preprocessing import preprocess_case
from nnunet_ext.imaging.reading import write_image
from nnunet_ext.trainers.reference_plans import create_liver_plans
from nnunet_ext.utils.progress import track_progress

# Each round has a learning rate, the labels on which patches are centered in turn, and the sides of its patches.
# Instance norms make a network depend on the extent of its input, so the patches grow to the plan's.
ROUNDS = [
    (6e-3, (2, 1, 2, 0), [64] * 200 + [96] * 40 + [128] * 20),
    (4e-3, (2, 0, 0, 1, 0), [96] * 170 + [128] * 70),
]


NARROWING = 4


def build_network(plans: PlansManager, narrowing: int) -> torch.nn.Module:
    configuration = copy.deepcopy(plans.get_configuration("3d_fullres"))
    arguments = configuration.network_arch_init_kwargs
    arguments["features_per_stage"] = [width // narrowing for width in arguments["features_per_stage"]]
    return nnUNetTrainer.build_network_architecture(plans, configuration, 1, 3, False)


def widen_network(narrow: torch.nn.Module, full: torch.nn.Module) -> torch.nn.Module:
    """Give ``full`` weights that compute what ``narrow`` does: each channel is repeated, and the copies share it."""
    weights = {}
    for (key, weight), target in zip(narrow.state_dict().items(), full.state_dict().values(), strict=True):
        for axis, (old, new) in enumerate(zip(weight.shape, target.shape, strict=True)):
            is_input = weight.ndim > 1 and axis == (0 if "transpconvs" in key else 1)
            weight = weight.repeat_interleave(new // old, axis) / (new // old if is_input else 1)
        weights[key] = weight.contiguous()
    full.load_state_dict(weights)
    return full


def train_network(
    network: torch.nn.Module,
    data: np.ndarray,
    seg: np.ndarray,
    learning_rate: float,
    labels: Sequence[int],
    sides: list[int],
    seed: int = 0,
) -> None:
    random, device = np.random.default_rng(seed), next(network.parameters()).device
    loss = DC_and_CE_loss({"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}, {})
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    centers = [np.argwhere(seg[0, ::4, ::4, ::4] == label) * 4 for label in labels]
    for step, side in enumerate(track_progress(sides, "Steps", len(sides))):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - step / len(sides)))
        center = random.choice(centers[step % len(labels)]) + random.integers(-side // 3, side // 3, 3)
        corner = np.clip(center - side // 2, 0, np.subtract(seg.shape[1:], side))
        box = (None, slice(None), *map(slice, corner, corner + side))
        axes = [axis for axis in (2, 3, 4) if random.random() < 0.5]
        image, target = (torch.from_numpy(array[box]).to(device).flip(axes) for array in (data, seg))
        optimizer.zero_grad()
        loss(network(image), target.clamp(0)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1, error_if_nonfinite=True)
        optimizer.step()


def write_inputs(work: Path, image: sitk.Image, target: sitk.Image, device: str) -> None:
    plans = PlansManager(create_liver_plans())
    configuration = plans.get_configuration("3d_fullres")
    write_image(image, work / "scan" / "liver_0000.nii.gz")
    size = (128 * np.array(configuration.spacing[::-1]) / image.GetSpacing()).astype(int)
    tumors = np.argwhere(sitk.GetArrayViewFromImage(target) == 2)
    corner = np.clip(tumors[len(tumors) // 2][::-1] - size // 2, 0, image.GetSize() - size)
    write_image(sitk.RegionOfInterest(image, size.tolist(), corner.tolist()), work / "crop" / "liver_0000.nii.gz")

    arrays = (sitk.GetArrayFromImage(each)[None] for each in (image, target))
    case = preprocess_case(*arrays, {"spacing": image.GetSpacing()[::-1]}, plans.plans, configuration.configuration)
    torch.manual_seed(0)
    network = accelerate_network(build_network(plans, NARROWING).to(device))
    for each in ROUNDS:
        train_network(network, *case[:2], *each)
    full = build_network(plans, 1)
    for fold in range(5):  # A few more steps make the folds differ.
        train_network(network, *case[:2], 2e-4, (2, 1, 0), [128] * 3, seed=fold)
        write_model(work / "model", plans.plans, widen_network(network, full), 3, mirror=True, fold=fold)


def main(work: str, device: str = "cpu") -> None:
    write_inputs(Path(work), *load_liver_case(), device)


if __name__ == "__main__":
    main(*sys.argv[1:])
