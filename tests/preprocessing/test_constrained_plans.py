import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_ext.cli import main
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.preprocessing.constrained_plans import create_constrained_plans
from nnunet_ext.preprocessing.topology import find_nearest_patch, replace_patch_size
from nnunet_ext.trainers.memory_estimation import estimate_memory
from nnunet_ext.trainers.reference_plans import LIVER_DATASET, create_liver_plans
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json
from tests.preprocessing.builders import read_files


def resize_liver_plans(configuration="3d_fullres", **constraints):
    plans = create_constrained_plans(
        create_liver_plans(), "mine", Budget(**constraints), [configuration], LIVER_DATASET
    )
    return plans, plans["configurations"][configuration]


def test_preprocess_adds_custom_plans_and_never_replaces_them(toy, capsys):
    argv = "preprocess -d 7 -p small -pl nnUNetPlannerResEncM -overwrite_target_spacing 2 1 1 --patch 8 16 16"
    argv, before = [*argv.split(), "--batch", "3", "--width", "4"], read_files(toy.preprocessed)
    assert main(argv) == 0
    assert "nnUNetv2_train 7 3d_fullres 0 -tr nnUNetTrainerFast -p small\n" in capsys.readouterr().out
    assert before.items() < read_files(toy.preprocessed).items()
    plans = read_json(toy.preprocessed / "small.json")
    (configuration,) = plans["configurations"].values()
    assert [configuration[key] for key in ("spacing", "patch_size", "batch_size")] == [[2, 1, 1], [8, 16, 16], 3]
    assert (plans["plans_name"], configuration["data_identifier"]) == ("small", "small_3d_fullres")
    network = get_network_from_plans(*configuration["architecture"].values(), 1, 3, False, False)
    assert (type(network).__name__, network.encoder.output_channels) == ("ResidualEncoderUNet", [4, 8, 16])
    assert network(torch.zeros(1, 1, 8, 16, 16)).shape == (1, 3, 8, 16, 16)

    assert (main(argv), main(argv[:5]), main([*argv[:-1], "8"])) == (0, 0, 1)
    assert "created with other options" in capsys.readouterr().err
    assert read_json(toy.preprocessed / "small.json") == plans


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch 2", "need a name"),
        ("--batch 2 -p nnUNetPlans", "reserved for the default plans"),
        ("--batch 2 -p a__b", "cannot be called"),
        ("--batch 2 -p ../b", "cannot be called"),
        ("--batch 2 -p dataset", "cannot be called"),
        ("--batch 0 -p x", "above 0"),
        ("-gpu_memory_target nan -p x", "above 0"),
        ("--patch 16 -p x", "expected three, or two"),
        ("--for nnUNetTrainerFast -p x", "-gpu_memory_target"),
        ("--recipe tgunet -p x --patch 32 32", "3d_fullres has 3"),
        ("--recipe tgunet -p x --patch 37 80 75", "--patch 40 80 80"),
        ("--recipe tgunet -p x --patch 2 2 2", "The nearest"),
    ],
)
def test_preprocess_rejects_invalid_constraints(options, message, toy, capsys):
    assert main(["preprocess", "-d", "7", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (toy.preprocessed / "x.json").exists()


@given(st.lists(st.tuples(st.sampled_from([0.5, 0.8, 2.0, 5.0]), st.integers(1, 300)), min_size=2, max_size=3))
def test_find_nearest_patch_fits_upstream_network(axes):
    spacing, patch = map(list, zip(*axes, strict=True))
    nearest = find_nearest_patch(spacing, patch)
    configuration = create_liver_plans()["configurations"]["2d" if len(axes) == 2 else "3d_fullres"] | {
        "spacing": spacing
    }
    with torch.device("meta"):
        network = get_network_from_plans(
            *replace_patch_size(configuration, nearest)["architecture"].values(), 1, 2, False, True
        )
        outputs = network(torch.empty(1, 1, *nearest))
    assert list(outputs[0].shape[2:]) == nearest == find_nearest_patch(spacing, nearest)
    assert len(outputs) >= 2


@pytest.mark.parametrize(("configuration", "gigabytes"), [("3d_fullres", 6), ("2d", 4)])
def test_constrained_plans_use_most_of_the_memory(configuration, gigabytes):
    plans, fitted = resize_liver_plans(configuration, gigabytes=gigabytes, trainer="nnUNetTrainerMSFANet")
    required_bytes = estimate_memory(
        get_trainer_class("nnUNetTrainerMSFANet"), plans, configuration, LIVER_DATASET
    ).gpu_bytes
    assert 0.75 * gigabytes < required_bytes / 2**30 <= gigabytes
    assert fitted["batch_size"] == 2 if configuration == "3d_fullres" else fitted["patch_size"] == [512, 512]


def test_constrained_plans_suggest_fitting_patch():
    constraints = {"gigabytes": 2, "trainer": "nnUNetTrainerFast"}
    with pytest.raises(UserError, match=r"--patch \d+ \d+ \d+ --batch 2") as error:
        resize_liver_plans(patch=[128, 128, 128], **constraints)
    patch = list(map(int, str(error.value).partition("--patch")[2].split()[:3]))
    assert resize_liver_plans(patch=patch, **constraints)[1]["patch_size"] == patch
    assert math.prod(patch) > 48**3
