"""``stored/checkpoint_best.safetensors`` is ``create_checkpoint()`` as nnU-Net 2.9.2 wrote it."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.load_pretrained_weights import load_pretrained_weights
from torch import nn

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.upstream.checkpoint_arrays import read_weight_arrays
from nnunet_ext.upstream.checkpoint_files import find_checkpoint, list_checkpoints
from nnunet_ext.upstream.checkpoints import (
    UntrustedCheckpointError,
    load_checkpoint_data,
    prepare_pretrained_checkpoint,
    save_checkpoint_data,
)
from nnunet_ext.utils.errors import UserError

STORED_CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint_best.safetensors"


def create_network():
    """One layer occurs twice, as in nnU-Net's networks, and its weight is channels-last."""
    convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    return nn.Sequential(convolution, nn.BatchNorm2d(3), convolution)


def create_checkpoint():
    weights = create_network().state_dict()
    for tensor in weights.values():
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape))
    return {
        "network_weights": weights,
        "optimizer_state": {"state": {0: {"moment": torch.arange(3).bfloat16(), "empty": torch.ones(0)}}},
        "grad_scaler_state": None,
        "logging": {"losses": [np.float32(0.5), np.float32(0.25)], "dice": [[np.float64(1)]]},
        "_best_ema": np.float64(0.75),
        "init_args": {"configuration": "2d", "device": torch.device("cpu")},
        "inference_allowed_mirroring_axes": (0, 1),
    }


@pytest.fixture(params=["pth", "safetensors"])
def checkpoint_path(request, tmp_path):
    path = tmp_path / f"checkpoint_best.{request.param}"
    torch.save(create_checkpoint(), path) if request.param == "pth" else shutil.copy(STORED_CHECKPOINT, path)
    return path


@pytest.mark.parametrize("zipped", [False, True])
def test_load_checkpoint_data_returns_saved_values(checkpoint_path, zipped):
    if zipped:
        with zipfile.ZipFile(checkpoint_path.with_suffix(".zip"), "w") as archive:
            archive.write(checkpoint_path, checkpoint_path.name)
        checkpoint_path = find_checkpoint(zipfile.Path(archive.filename), "checkpoint_best")
    actual, expected = load_checkpoint_data(checkpoint_path), create_checkpoint()
    assert actual["network_weights"]._metadata == expected["network_weights"]._metadata
    for key in ("network_weights", "optimizer_state"):
        torch.testing.assert_close(actual.pop(key), expected.pop(key), rtol=0, atol=0)
    actual["init_args"]["device"] = torch.device(actual["init_args"]["device"])
    assert actual == expected
    assert load_checkpoint_data(checkpoint_path, ["_best_ema", "absent"]) == {"_best_ema": 0.75}


def test_read_weight_arrays_matches_state_dict(checkpoint_path):
    actual, expected = read_weight_arrays(checkpoint_path), create_checkpoint()["network_weights"]
    assert list(actual) == list(expected)
    for key, tensor in expected.items():
        np.testing.assert_array_equal(actual[key], tensor.numpy(), strict=True)


@pytest.mark.parametrize("read", [load_checkpoint_data, read_weight_arrays])
@pytest.mark.parametrize("size", [0, 5, 100, -30])
def test_readers_reject_truncated_file(checkpoint_path, read, size):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:size])
    with pytest.raises(UserError, match="truncated, corrupt"):
        read(checkpoint_path)


def test_readers_run_no_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "marker",)

    torch.save(create_checkpoint() | {"extra": DirectoryCreator()}, path := tmp_path / "checkpoint_final.pth")
    with pytest.raises(UntrustedCheckpointError):
        load_checkpoint_data(path)
    assert read_weight_arrays(path)["0.bias"].tolist() == [0, 1, 2]
    assert not (tmp_path / "marker").exists()


@pytest.mark.upstream
def test_save_checkpoint_data_replaces_other_format(checkpoint_path):
    path = save_checkpoint_data(load_checkpoint_data(checkpoint_path), checkpoint_path)
    assert list_checkpoints(path.parent) == [path] == [find_checkpoint(path.parent, checkpoint_path.name)]
    assert zipfile.is_zipfile(path) != IS_NNUNET_2_9
    final_path = save_checkpoint_data(create_checkpoint(), path.parent / "checkpoint_final")
    assert ("optimizer_state" in load_checkpoint_data(final_path)) != IS_NNUNET_2_9


@pytest.mark.upstream
def test_prepare_pretrained_checkpoint_loads_in_upstream(checkpoint_path, tmp_path):
    network = create_network()
    load_pretrained_weights(network, str(prepare_pretrained_checkpoint(checkpoint_path, tmp_path)))
    torch.testing.assert_close(network.state_dict(), create_checkpoint()["network_weights"])
