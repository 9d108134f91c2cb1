"""nnU-Net's streaming predictor, which may detach a network's output layer and copies the network for each 2D fold."""

import copy

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.acceleration.patching import restore_network
from nnunet_ext.trainers.name_parser import NETWORKS, list_variants
from nnunet_ext.trainers.reference_plans import LIVER_DATASET, create_liver_plans
from nnunet_ext.trainers.registry import get_trainer_class
from tests.architectures.contract import perturb_parameters

pytestmark = pytest.mark.upstream(since="2.9")
CLASS_COUNT = 9  # More than the features of two folds, from which on the predictor detaches the output layer.
DATASET = LIVER_DATASET | {"labels": {"background": 0, **{f"organ_{label}": label for label in range(1, CLASS_COUNT)}}}


def create_plans_manager():
    plans = create_liver_plans()
    for configuration in plans["configurations"].values():
        configuration["patch_size"] = [8, 8, 16][-len(configuration["patch_size"]) :]
        topology = configuration["architecture"]["arch_kwargs"]
        topology |= {key: topology[key][:3] for key in ("kernel_sizes", "strides", "n_conv_per_stage")}
        topology |= {"n_stages": 3, "features_per_stage": [4, 6, 8], "n_conv_per_stage_decoder": [2, 2]}
    return PlansManager(plans)


def compare_predictors(name, configuration_name, fold_count):
    """Assert that streaming the trainer's network gives the default predictor's mask from the unaccelerated one."""
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming

    torch.manual_seed(0)
    trainer, plans = get_trainer_class(f"nnUNetTrainer{name}"), create_plans_manager()
    configuration = plans.get_configuration(configuration_name)
    network = trainer.build_network_architecture(plans, configuration, 1, CLASS_COUNT, False)
    if getattr(trainer, "threshold", None):
        network.set_threshold(trainer.threshold, regions=False)
    weights = [copy.deepcopy(perturb_parameters(network).state_dict()) for _ in range(fold_count)]
    options = {"tile_step_size": 1.0, "device": torch.device("cpu"), "allow_tqdm": False}
    default, streaming = nnUNetPredictor(**options), nnUNetPredictorStreaming(**options)
    default.manual_initialization(
        restore_network(copy.deepcopy(network)), plans, configuration, weights, DATASET, "", (0,)
    )
    streaming.manual_initialization(network, plans, configuration, weights, DATASET, "", (0,))

    scan = np.random.default_rng(0).normal(100, 40, (1, 10 if configuration_name == "3d_fullres" else 2, 8, 16))
    properties = {"spacing": plans.original_median_spacing_after_transp}
    expected = default.predict_single_npy_array(scan.astype(np.float32), dict(properties))
    actual = streaming.predict_single_npy_array_streaming(scan.astype(np.float32), dict(properties))
    assert len(np.unique(expected)) > 1, name
    assert np.mean(actual == expected) > 0.99, name  # Both sum in float16, so near ties may differ.
    return streaming


@pytest.fixture(autouse=True)
def _use_float32(monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
@pytest.mark.parametrize("network", NETWORKS)
def test_streaming_predictor_matches_default_on_two_folds(network, configuration):
    predictor = compare_predictors(network, configuration, fold_count=2)
    is_head_detached = predictor.feature_ring_status.startswith("on")
    assert is_head_detached == ((network, configuration) == ("Fast", "3d_fullres"))


@pytest.mark.parametrize("network", NETWORKS[1:])
def test_streaming_predictor_matches_default_on_variants(network):
    for variant in [*list_variants(network), "paper"]:
        compare_predictors(f"{network}_{variant}", "3d_fullres", fold_count=1)
