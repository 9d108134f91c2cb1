"""One entry for each paper: its network's variants, its training, its recipe and its table. Imports no torch.

The entry's ``trainer`` is a class in ``paper_trainers.py``, which names the network and the loss. The pages under
docs/networks say which of these values the paper states.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from nnunet_ext.trainers.schedule import Schedule

NetworkOptions = Mapping[str, bool | str]
Augmentation = Literal["nnU-Net's", "rotations and flips", "none"]


@dataclass(frozen=True)
class Variant:
    """``options`` are keyword arguments of the network's class, and ``settings`` attributes of its trainer."""

    summary: str
    options: NetworkOptions = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """A paper's preprocessing, patch and batch."""

    patch: tuple[int, ...]  # across slices first; two axes make a 2D configuration
    batch: int
    window: tuple[float, float] | None = None  # Hounsfield units that become 0 and 1
    spacing: tuple[float, float, float] | None = None  # millimeters; otherwise the dataset's median
    pixel_scale: float = 1  # times the median pixel size
    whole_slices: bool = False  # pixels so large that the largest slice fits the patch
    nearest: bool = False  # nearest neighbor for labels, and for images across thick slices

    @property
    def configuration(self) -> str:
        return "2d" if len(self.patch) == 2 else "3d_fullres"


@dataclass(frozen=True)
class Paper:
    name: str  # in trainer names
    title: str  # in tables
    summary: str
    variants: Mapping[str, Variant]
    rows: tuple[str, ...]  # the variants in the paper's tables, its own baseline first; the complete network is last
    comparators: tuple[str, ...]  # the other networks in its tables, as far as COMPARATORS has them
    unavailable: tuple[str, ...]  # those that COMPARATORS lacks
    row_titles: Mapping[str, str]  # the titles of those variants in its table
    modules: Mapping[str, str]  # the module columns of its table, each with the network's option that it shows
    metrics: tuple[str, ...]  # the other columns
    recipe: Recipe
    # What _paper changes, besides batch norm:
    schedule: Schedule
    steps: int  # the paper's length on the paper's own data
    augmentation: Augmentation = "none"
    options: NetworkOptions = field(default_factory=dict)
    threshold: float | None = None
    postprocessing: bool = False  # benchmark keeps the largest component, and fills its holes

    @property
    def trainer(self) -> str:
        return f"nnUNetTrainer{self.name}"

    def get_enabled_modules(self, variant: str | None) -> dict[str, bool]:
        """Return which modules ``variant`` has. The complete network, None, has all."""
        options = self.variants[variant].options if variant else {}
        return {title: options.get(option, True) in (True, title) for title, option in self.modules.items()}


def _create_ablation(summary: str, modules: str, *enabled: str) -> Variant:
    return Variant(summary, {module: module in enabled for module in modules.split()})


def _create_unetpp_variant(summary: str, activation: str, *, mcam: bool = False, **gate: str) -> Variant:
    return Variant(summary, {"mcam": mcam, "sme": False, "activation": activation, **gate})


# Networks from other libraries, for the papers' comparison tables.
COMPARATORS: Mapping[str, str] = {
    "BasicUNet": "a plain U-Net, from MONAI",
    "ResUNet": "a U-Net of residual blocks, from dynamic-network-architectures",
    "VNet": "V-Net, from MONAI",
    "UNETR": "UNETR, from MONAI",
    "SwinUNETR": "Swin UNETR, from MONAI",
}
COMPARATOR_TITLES: Mapping[str, str] = {
    "BasicUNet": "U-Net (MONAI)",
    "ResUNet": "Residual U-Net",
    "VNet": "V-Net",
    "UNETR": "UNETR",
    "SwinUNETR": "Swin UNETR",
}

PAPERS: Mapping[str, Paper] = {
    "tgunet": Paper(
        name="TGUNet",
        title="TGU-Net",
        summary="selective kernels on the skips, a cross-shaped transformer in the bottleneck",
        variants={
            "plain": _create_ablation("the U-Net alone", "tem lem cst"),
            "TEM": _create_ablation("only the texture enhancement module", "tem lem cst", "tem"),
            "LEM": _create_ablation("only the local encoding module", "tem lem cst", "lem"),
            "CST": _create_ablation("only the cross-shaped transformer", "tem lem cst", "cst"),
            "denseTEM": Variant("dense TEM branches, as the paper reads: ten times the FLOPs", {"dense_tem": True}),
            "depthwiseTEM": Variant("depthwise TEM branches: the default, unless _paper", {"dense_tem": False}),
        },
        rows=("plain", "LEM", "TEM", "CST"),
        comparators=("BasicUNet", "ResUNet", "UNETR", "SwinUNETR"),
        unavailable=("nnFormer", "MedFormer"),
        row_titles={"plain": "U-Net", "LEM": "+ LEM", "TEM": "+ TEM", "CST": "+ CST"},
        modules={"LEM": "lem", "TEM": "tem", "CST": "cst"},
        metrics=("iou", "dice", "precision", "recall", "kappa"),
        recipe=Recipe((64, 64, 64), batch=8, window=(-200, 250), spacing=(1.0, 0.767578125, 0.767578125), nearest=True),
        schedule=Schedule("Adam", 1e-3, "linear"),
        steps=5000,
        options={"dense_tem": True},
    ),
    "msfanet": Paper(
        name="MSFANet",
        title="MSFA-Net",
        summary="dilated residual blocks, attention from neighboring stages, a fused output",
        variants={
            "plain": _create_ablation("the U-Net alone", "drc msfa ds"),
            "DRC": _create_ablation("only the dilated residual blocks", "drc msfa ds", "drc"),
            "DS": _create_ablation("only the fused output", "drc msfa ds", "ds"),
            "DRCDS": _create_ablation("residual blocks and the fused output", "drc msfa ds", "drc", "ds"),
            "MSFA": _create_ablation("only the attention on the skips", "drc msfa ds", "msfa"),
        },
        rows=("plain", "DRC", "DS", "DRCDS", "MSFA"),
        comparators=("BasicUNet",),
        unavailable=(),
        row_titles={"plain": "U-Net", "DRC": "+ DRC", "DS": "+ DS", "DRCDS": "+ DRC + DS", "MSFA": "+ MSFA"},
        modules={"DRC": "drc", "DS": "ds", "MSFA": "msfa"},
        metrics=("dice", "global_dice", "iou", "voe", "rvd", "assd", "mssd"),
        recipe=Recipe((16, 256, 256), batch=2, window=(-200, 200), pixel_scale=2),
        schedule=Schedule("Adam", 1e-4, "staircase", stairs=50, factor=0.95),
        steps=68_075,  # 50 passes over 2,723 patches in batches of 2
        threshold=0.7,
        postprocessing=True,
    ),
    "caunetpp": Paper(
        name="CAUNetPP",
        title="CA-UNet++",
        summary="UNet++ with coordinate attention, Mish, and squeeze and excitation",
        variants={
            "M1": _create_unetpp_variant("UNet++", "ReLU"),
            "M2": _create_unetpp_variant("MCAM nodes with ReLU", "ReLU", mcam=True),
            "M3": _create_unetpp_variant("MCAM nodes with Mish", "Mish", mcam=True),
            **{name: _create_unetpp_variant(f"UNet++ with {name}", name) for name in ("Tanh", "Swish", "Mish")},
            **{
                name: _create_unetpp_variant(f"UNet++ with Mish and {name}", "Mish", gate=name)
                for name in ("SE", "CBAM", "ECA", "CA")
            },
        },
        rows=("M1", "Tanh", "Swish", "Mish", "SE", "CBAM", "ECA", "CA", "M2", "M3"),
        comparators=("BasicUNet",),
        unavailable=("3D U-Net", "Swin-UNet", "DD-UNet", "LRAE-UNet", "AI-UNet"),
        row_titles={
            "M1": "UNet++",
            **{name: f"+ {name}" for name in ("Tanh", "Swish", "Mish")},
            **{name: f"+ Mish + {name}" for name in ("SE", "CBAM", "ECA", "CA")},
            "M2": "+ MCAM",
            "M3": "+ MCAM + Mish",
        },
        modules={"MCAM": "mcam", "Mish": "activation", "SME": "sme"},
        metrics=("mean_iou", "mean_pixel_accuracy", "dice", "mssd"),
        recipe=Recipe((256, 256), batch=8, whole_slices=True),
        schedule=Schedule("SGD", 1e-3, "staircase", momentum=0.9, weight_decay=1e-4),
        steps=62_000,  # 200 passes over 80% of 3,100 slices in batches of 8
    ),
    "densebifpn": Paper(
        name="DenseBiFPN",
        title="Dense Bi-FPN",
        summary="a dense U-Net with a bidirectional feature pyramid",
        variants={
            "plain": _create_ablation("the classic U-Net: ReLU, no dropout, one output", "dense bifpn mish ds"),
            "DS": _create_ablation("the classic U-Net with deep supervision", "dense bifpn mish ds", "ds"),
            "dense": _create_ablation(
                "the complete network without the pyramid", "dense bifpn mish ds", "dense", "mish", "ds"
            ),
            "BiFPN": _create_ablation(
                "the complete network without the dense blocks", "dense bifpn mish ds", "bifpn", "mish", "ds"
            ),
            "trueRatio": Variant(
                "the paper's own loss, weighted by the training set's ratio", {}, {"true_ratio": True}
            ),
        },
        rows=("plain", "DS", "dense", "BiFPN", "trueRatio"),
        comparators=("BasicUNet", "VNet"),
        unavailable=(),
        row_titles={
            "plain": "U-Net",
            "DS": "+ DS",
            "dense": "Without Bi-FPN",
            "BiFPN": "Without dense blocks",
            "trueRatio": "With the paper's loss",
        },
        modules={"DS": "ds", "Mish": "mish", "Dense": "dense", "Bi-FPN": "bifpn"},
        metrics=("dice", "recall", "precision"),
        recipe=Recipe((64, 64, 64), batch=8, window=(-1000, 400)),
        schedule=Schedule("Adam", 1e-3, "staircase", stairs=4, factor=0.1),
        steps=11_860,  # 100 passes over 80% of 1,186 nodules in batches of 8
        augmentation="rotations and flips",
    ),
}
