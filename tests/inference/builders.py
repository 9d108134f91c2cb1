"""Tiny models in nnU-Net's layout, scans for them, and upstream nnU-Net's results to compare with."""

import csv
import json

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

from nnunet_ext.cli import main
from nnunet_ext.formats.fold_record import FOLD_RECORD_FILE
from nnunet_ext.formats.provenance import Provenance

LABELS = {"background": 0, "organ": 1, "lesion": 2}
REGIONS = {"labels": {"background": 0, "organ": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]}
MANY_LABELS = {"labels": {"background": 0} | {f"class {value}": value for value in range(1, 20)}}


def make_configuration(patch, residual=False):
    dims = len(patch)
    resampling = {"data": (False, 3), "seg": (True, 1), "probabilities": (False, 1)}
    return {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": [1.6, 0.9, 0.7][-dims:],
        **{f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in resampling},
        **{
            f"resampling_fn_{kind}_kwargs": {"is_seg": is_seg, "order": order, "order_z": 0, "force_separate_z": None}
            for kind, (is_seg, order) in resampling.items()
        },
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet."
            + ("ResidualEncoderUNet" if residual else "PlainConvUNet"),
            "arch_kwargs": {
                "n_stages": 3,
                "features_per_stage": [8, 16, 32],
                "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
                "kernel_sizes": [[3] * dims] * 3,
                "strides": [[1] * dims, [2] * dims, [1, 2, 2][-dims:]],
                "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 1, 1],
                "n_conv_per_stage_decoder": [1, 1],
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "dropout_op": None,
                "dropout_op_kwargs": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }


def build_planned_network(plans, configuration, channels, heads, enable_deep_supervision):
    names = (configuration.network_arch_class_name, configuration.network_arch_init_kwargs)
    imports = configuration.network_arch_init_kwargs_req_import
    return get_network_from_plans(*names, imports, channels, heads, deep_supervision=enable_deep_supervision)


def make_model(
    parent,
    name="3d_fullres",
    *,
    patch=(8, 16, 16),
    residual=False,
    folds=(0,),
    channels=("CT",),
    mirror=(1,),
    trainer="nnUNetTrainer",
    build=build_planned_network,
    plans=(),
    config=(),
    dataset=(),
):
    """Random weights scatter every label over a scan, which is a stricter test of agreement than a trained model."""
    scale = {"mean": 0.0, "std": 150.0, "percentile_00_5": -400.0, "percentile_99_5": 400.0}
    schemes = {"CT": "CTNormalization", "nonorm": "NoNormalization"}
    base = make_configuration(patch, residual) | {
        "normalization_schemes": [schemes.get(channel, "ZScoreNormalization") for channel in channels],
        "use_mask_for_norm": [channel not in schemes for channel in channels],
    }
    plans = {
        "dataset_name": "Dataset007_Tiny",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {str(index): scale for index in range(len(channels))},
        "configurations": {name: base | dict(config)},
    } | dict(plans)
    dataset = {"channel_names": dict(enumerate(channels)), "labels": LABELS, "file_ending": ".nii.gz"} | dict(dataset)
    directory = parent / "Dataset007_Tiny" / f"{trainer}__nnUNetPlans__{name}"
    directory.mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    manager = PlansManager(plans)
    sizes = (
        determine_num_input_channels(manager, name, dataset),
        manager.get_label_manager(dataset).num_segmentation_heads,
    )
    for seed, fold in enumerate(folds):
        torch.manual_seed(seed)
        network = build(manager, manager.get_configuration(name), *sizes, False)
        for key, weight in network.named_parameters():
            weight.data += 0.05 * torch.randn_like(weight)  # Some layers start at zero, and would go untested.
            if "seg_layers" in key and weight.ndim > 1:  # No class always wins, and few voxels are near a tie.
                weight.data = 10 * (weight.data - weight.data.mean(1, keepdim=True))
        (directory / f"fold_{fold}").mkdir()
        checkpoint = {
            "network_weights": network.state_dict(),
            "optimizer_state": {"momentum": torch.ones(100_000)},
            "logging": {"mean_fg_dice": [np.float64(0.5), np.float32(0.6)], "steps": [np.int64(1)]},
            "trainer_name": trainer,
            "init_args": {
                "configuration": name,
                "plans": plans,
                "dataset_json": dataset,
                "device": torch.device("cpu"),
            },
            "inference_allowed_mirroring_axes": mirror,
        }
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def record_training(model, fold=0, **facts):
    """Write the record that nnunet-ext's trainers write for a fold."""
    Provenance({}, facts).write(model / f"fold_{fold}" / FOLD_RECORD_FILE)
    return model


def make_threshold_model(parent, **options):
    """The network labels every voxel above 50 HU as organ, so the expected mask is known."""
    model = make_model(parent, config={"spacing": [1.0, 1.0, 1.0]}, patch=(16, 32, 32), mirror=None, **options)
    layers = {"norm_op": None, "norm_op_kwargs": None, "features_per_stage": [1, 1, 1]}
    manager = PlansManager(str(model / "plans.json"))
    manager.plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"].update(layers)
    (model / "plans.json").write_text(json.dumps(manager.plans))
    network = build_planned_network(manager, manager.get_configuration("3d_fullres"), 1, 3, False).requires_grad_(False)
    for weight in network.parameters():
        weight.zero_()
    first, last = network.encoder.stages[0][0].convs[0].conv, network.decoder.stages[-1].convs[0].conv
    # Adding 9 keeps all values above the kink of the activations.
    first.weight[0, 0, 1, 1, 1], first.bias[0], last.weight[0, 1, 1, 1, 1] = 1, 9 - 50 / 150, 1
    network.decoder.seg_layers[-1].weight[1] = 10
    network.decoder.seg_layers[-1].bias[:] = torch.tensor([0, -90, -9])
    path = model / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"network_weights": network.state_dict()}, path)
    return model


def make_cascade(parent, **options):
    make_model(parent, "3d_lowres", config={"spacing": [2.4, 1.3, 1.1]}, **options)
    return make_model(parent, "3d_cascade_fullres", config={"previous_stage": "3d_lowres"}, **options)


def make_scan(shape=(11, 24, 36), seed=0):
    """Smooth Hounsfield units."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return (noise * 200 / noise.std()).astype(np.int16)


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_statuses(out):
    return {row["case"]: row["error"] or row["status"] for row in read_table(out / "volumes.csv")}


def run_predict(model, source, output, *flags):
    return main(["predict", "-device", "cpu", *map(str, ["-m", model, "-i", source, "-o", output, *flags])])


def run_upstream_predict(model, source, output, previous=None, folds=None, **options):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False, **options)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    output.mkdir()
    predictor.predict_from_files_sequential(str(source), str(output), True, True, previous and str(previous))
    return output


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
