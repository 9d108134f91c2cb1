"""The plans on which speed is measured: those that nnU-Net 2.8.1 makes for the LiTS liver scans. Imports no torch."""

from typing import Any

LIVER_DATASET: dict[str, Any] = {
    "channel_names": {"0": "CT"},
    "labels": {"background": 0, "liver": 1, "tumor": 2},
    "numTraining": 131,
    "file_ending": ".nii.gz",
}
_PIXEL_SIZE_MM = 0.76953125


def create_liver_plans() -> dict[str, Any]:
    """Create plans with the configurations ``2d`` and ``3d_fullres``, in the format of a plans file."""
    intensities = {"mean": 99.348213, "std": 37.44974, "median": 100.0, "min": -986.0, "max": 5475.0}
    return {
        "dataset_name": "Dataset003_Liver",
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": [1.0, _PIXEL_SIZE_MM, _PIXEL_SIZE_MM],
        "original_median_shape_after_transp": [343, 512, 512],
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {
            "2d": _create_configuration("2d", [512] * 2, batch=12, widths=[32, 64, 128, 256, 512, 512, 512, 512]),
            "3d_fullres": _create_configuration("3d_fullres", [128] * 3, batch=2, widths=[32, 64, 128, 256, 320, 320]),
        },
        "experiment_planner_used": "ExperimentPlanner",
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {
            "0": intensities | {"percentile_00_5": -17.0, "percentile_99_5": 198.0}
        },
    }


def _create_configuration(name: str, patch: list[int], batch: int, widths: list[int]) -> dict[str, Any]:
    dims, stage_count = len(patch), len(widths)
    configuration = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": batch,
        "batch_dice": True,
        "patch_size": patch,
        "median_image_size_in_voxels": [474.0, 512.0, 512.0][-dims:],
        "spacing": [1.0, _PIXEL_SIZE_MM, _PIXEL_SIZE_MM][-dims:],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": {
                "n_stages": stage_count,
                "features_per_stage": widths,
                "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
                "kernel_sizes": [[3] * dims] * stage_count,
                "strides": [[1] * dims] + [[2] * dims] * (stage_count - 1),
                "n_conv_per_stage": [2] * stage_count,
                "n_conv_per_stage_decoder": [2] * (stage_count - 1),
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
                "norm_op_kwargs": {"eps": 1e-05, "affine": True},
                "dropout_op": None,
                "dropout_op_kwargs": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for array_name, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        options = {"is_seg": array_name == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration |= {
            f"resampling_fn_{array_name}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{array_name}_kwargs": options,
        }
    return configuration
