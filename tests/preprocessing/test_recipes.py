import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.normalization.default_normalization_schemes import CTNormalization
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_ext.cli import main
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.preprocessing.recipe_plans import create_recipe_plans
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json
from tests.preprocessing.builders import read_files


@pytest.fixture
def default(toy):
    return read_json(toy.preprocessed / "nnUNetPlans.json")


def plan_recipe(recipe, default, spacing=(2.0, 0.7, 0.7), shape=(100, 512, 512)):
    fingerprint = {"spacings": [spacing] * 3, "shapes_after_crop": [shape, *[np.subtract(shape, 20)] * 2]}
    plans = create_recipe_plans(PAPERS[recipe].recipe, "name", default, fingerprint)
    return plans, *plans["configurations"].values()


@pytest.mark.parametrize(
    ("recipe", "command"),
    [
        ("tgunet", "3d_fullres 0 -tr nnUNetTrainerTGUNet_paper -p nnUNetPlans_tgunet"),
        ("msfanet", "3d_fullres 0 -tr nnUNetTrainerMSFANet_paper -p nnUNetPlans_msfanet"),
        ("caunetpp", "2d 0 -tr nnUNetTrainerCAUNetPP_paper -p nnUNetPlans_caunetpp"),
        ("densebifpn", "3d_fullres 0 -tr nnUNetTrainerDenseBiFPN_paper -p nnUNetPlans_densebifpn"),
    ],
)
def test_recipe_adds_plans_that_upstream_builds(toy, capsys, recipe, command):
    before = read_files(toy.preprocessed)
    assert main(["preprocess", "-d", "7", "--recipe", recipe]) == 0
    assert f"nnUNetv2_train 7 {command}\n" in capsys.readouterr().out
    assert before.items() < read_files(toy.preprocessed).items()
    plans = read_json(toy.preprocessed / f"nnUNetPlans_{recipe}.json")
    (configuration,) = plans["configurations"].values()
    assert plans["plans_name"] == f"nnUNetPlans_{recipe}"
    assert len(list((toy.preprocessed / configuration["data_identifier"]).glob("toy_*"))) == 9
    with torch.device("meta"):
        network = get_network_from_plans(*configuration["architecture"].values(), 1, 3, False, False)
    assert len(network.encoder.stages) == 5
    assert not np.any(configuration["patch_size"] % np.prod(network.encoder.strides, 0))


@pytest.mark.parametrize(
    ("recipe", "spacing", "patch", "batch", "scaled"),
    [
        ("tgunet", [1, 0.767578125, 0.767578125], [64, 64, 64], 8, [0, 200 / 450, 400 / 450, 1]),
        ("msfanet", [2, 1.4, 1.4], [16, 256, 256], 2, [0, 0.5, 1, 1]),
        ("caunetpp", [1.4, 1.4], [256, 256], 8, None),
        ("densebifpn", [2, 0.7, 0.7], [64, 64, 64], 8, [0, 1000 / 1400, 1200 / 1400, 1]),
    ],
)
def test_recipe_plans_match_paper_values(default, recipe, spacing, patch, batch, scaled):
    plans, configuration = plan_recipe(recipe, default)
    assert configuration["spacing"] == pytest.approx(spacing)
    assert (configuration["patch_size"], configuration["batch_size"]) == (patch, batch)
    if scaled:
        normalized = CTNormalization(False, plans[INTENSITY_PROPERTIES_KEY]["0"]).run(np.array([-3000.0, 0, 200, 3000]))
        assert normalized == pytest.approx(scaled)


@pytest.mark.parametrize(("spacing", "axes"), [((0.5, 0.8, 0.8), [0, 1, 2]), ((0.8, 0.8, 0.5), [2, 0, 1])])
def test_recipe_plans_put_thin_slices_first(default, spacing, axes):
    plans, configuration = plan_recipe("msfanet", default, spacing)
    assert plans["transpose_forward"] == axes
    assert np.take(axes, plans["transpose_backward"]).tolist() == [0, 1, 2]
    assert configuration["spacing"] == pytest.approx([0.5, 1.6, 1.6])


def test_recipe_window_requires_hounsfield_units(default, caplog):
    default[INTENSITY_PROPERTIES_KEY]["0"]["median"] = 1124.0
    with pytest.raises(UserError, match="Hounsfield"):
        plan_recipe("tgunet", default)
    default["configurations"]["3d_fullres"]["normalization_schemes"] = ["ZScoreNormalization"]
    assert plan_recipe("tgunet", default)[0][INTENSITY_PROPERTIES_KEY] == default[INTENSITY_PROPERTIES_KEY]
    assert "not applied" in caplog.text


def test_recipe_rejects_dataset_without_its_configuration(default):
    del default["configurations"]["3d_fullres"]
    with pytest.raises(UserError, match="is for 3d_fullres"):
        plan_recipe("tgunet", default)
