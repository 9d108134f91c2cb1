import shlex
import shutil

import blosc2
import pytest
import torch
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunet_ext.cli import main
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.preprocessing.finetuning import get_finetuning_trainer
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.upstream.checkpoints import load_checkpoint_data, save_checkpoint_data
from nnunet_ext.utils.files import read_json, write_json
from tests.preprocessing.builders import read_files, write_raw


def build_network(plans, classes):
    return get_network_from_plans(
        *plans["configurations"]["3d_fullres"]["architecture"].values(), 1, classes, True, True
    )


@pytest.fixture
def model(toy, tmp_path):
    """A model of nnU-Net's default trainer with five classes, from a dataset that is not present."""
    directory = tmp_path / "models" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    plans = read_json(toy.preprocessed / "nnUNetPlans.json") | {"dataset_name": "Dataset900_Other"}
    plans["configurations"]["3d_fullres"] |= {"spacing": [3, 1.4, 1.4], "next_stage": "cascade"}
    plans[INTENSITY_PROPERTIES_KEY]["0"]["mean"] = 77.0
    write_json(directory / "plans.json", plans)
    labels = {"background": 0, "a": 1, "b": 2, "c": 3, "d": 4}
    write_json(directory / "dataset.json", read_json(toy.raw / "dataset.json") | {"labels": labels})
    checkpoint = {
        "network_weights": build_network(plans, 5).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    (directory / "fold_0").mkdir()
    save_checkpoint_data(checkpoint, directory / "fold_0" / "checkpoint_final")  # safetensors under nnU-Net 2.9
    return directory


@pytest.mark.upstream
@pytest.mark.parametrize("zipped", [False, True])
def test_like_prints_command_with_model_plans_and_weights(toy, model, tmp_path, capsys, zipped):
    before = read_files(toy.preprocessed)
    source = shutil.make_archive(tmp_path / "shared", "zip", model.parent) if zipped else str(model)
    assert main(["preprocess", "-d", "7", "--like", source]) == 0
    assert before.items() < read_files(toy.preprocessed).items()
    *start, name, _, weights = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert start == ["nnUNetv2_train", "7", "3d_fullres", "0", "-tr", "nnUNetTrainerFast_finetune", "-p"]

    plans = read_json(toy.preprocessed / f"{name}.json")
    assert (plans["dataset_name"], plans["plans_name"]) == ("Dataset007_Toy", name)
    assert plans[INTENSITY_PROPERTIES_KEY]["0"]["mean"] == 77
    assert "next_stage" not in plans["configurations"]["3d_fullres"]
    assert blosc2.open(toy.preprocessed / f"{name}_3d_fullres" / "toy_0.b2nd", mode="r").shape == (1, 7, 10, 8)
    network = build_network(plans, 3)
    load_pretrained_weights(network, weights)
    key, value = next(iter(load_checkpoint_data(find_checkpoint(model / "fold_0"))["network_weights"].items()))
    assert torch.equal(network.state_dict()[key], value)


@pytest.mark.parametrize(("channel", "scheme"), [("MRI", "ZScoreNormalization"), ("CT", "CTNormalization")])
def test_like_replaces_unsuitable_normalization(toy, model, caplog, channel, scheme):
    plans = read_json(model / "plans.json")
    plans[INTENSITY_PROPERTIES_KEY]["0"] |= {"percentile_00_5": -900.0, "percentile_99_5": -300.0}
    write_json(model / "plans.json", plans)
    write_raw(toy.raw.parent, "Dataset008_New", channel_names={"0": channel})
    assert main(["preprocess", "-d", "8", "--like", str(model)]) == 0
    plans = read_json(next(toy.preprocessed.parent.glob("Dataset008_New/nnUNetPlans_like_*.json")))
    assert plans["configurations"]["3d_fullres"]["normalization_schemes"] == [scheme]
    assert plans[INTENSITY_PROPERTIES_KEY]["0"]["percentile_99_5"] > 200
    assert "of its own" in caplog.text


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"channel_names": {"0": "CT", "1": "PET"}}, [], "takes 1 channel"),
        ({"shape": (1, 22, 19)}, [], "single slices"),
        ({}, ["-c", "2d"], "is for 3d_fullres"),
    ],
)
def test_like_rejects_incompatible_dataset(toy, model, capsys, options, arguments, message):
    write_raw(toy.raw.parent, "Dataset008_New", **options)
    assert main(["preprocess", "-d", "8", "--like", str(model), *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trained_by", "expected"),
    [
        ("nnUNetTrainer_250epochs", "nnUNetTrainerFast_finetune"),
        ("nnUNetTrainerNoMirroring", "nnUNetTrainerFast_finetune_NoMirroring"),
        ("nnUNetTrainerTGUNet_CST_paper_50steps_seed1", "nnUNetTrainerTGUNet_CST_paper_finetune"),
        ("nnUNetTrainerBN", "nnUNetTrainerBN_finetune"),
        ("nnUNetTrainerDA5_200steps", "nnUNetTrainerDA5_finetune"),
        ("MyTrainer_lr3e-4_NoMirroring_seed2", "MyTrainer_finetune_NoMirroring"),
    ],
)
def test_get_finetuning_trainer_keeps_network(trained_by, expected):
    assert get_finetuning_trainer(trained_by) == expected
