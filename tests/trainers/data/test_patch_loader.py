"""``PatchLoader`` against nnU-Net's loader, with equal random numbers."""

import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_ext.trainers.data import affine
from nnunet_ext.trainers.data.patch_loader import PatchLoader, optimize_dataloader
from nnunet_ext.trainers.data.seeded_loader import SeededBatchIterator, seed_generators
from tests.trainers.data.builders import (
    CPU,
    assert_batches_close,
    create_loader,
    create_training_loader,
    get_batches,
    requires_cuda,
)

SETTINGS = {
    "3d": {"use_mask_for_norm": [False, True]},
    "dummy 2d, regions": {"dummy_2d": True, "regions": [(1, 2), 1], "ignore_label": 2},
    "2d": {"patch_shape": (15, 12)},
    "windowed, lung mask": {"statistics": {0: (0.4, 0.2)}, "mask_channel": 1},
}
all_settings = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


@pytest.mark.upstream
@all_settings
def test_patch_loader_matches_upstream(settings):
    loader = create_training_loader(**settings)
    assert_batches_close(get_batches(optimize_dataloader(loader), 6), get_batches(loader, 6), atol=2e-4)


@pytest.mark.parametrize("is_dense", [False, True], ids=["vote at boundaries", "vote everywhere, as on a GPU"])
@given(st.integers(0, 2**32), st.integers(2, 3), st.booleans(), st.lists(st.integers(3, 14), min_size=9, max_size=9))
def test_crop_matches_upstream_for_any_window_rotation_and_scale(is_dense, seed, axis_count, rotates, sizes):
    case_shape, window_shape, patch_shape = sizes[:3], [size + 4 for size in sizes[3:6]], sizes[6:]
    window_shape[: 3 - axis_count] = patch_shape[: 3 - axis_count]
    options = {"p_rotation": float(rotates), "p_scaling": 0.7, "border_mode_seg": "constant", "padding_value_seg": -1}
    transforms = [SpatialTransform(patch_shape[-axis_count:], 0, False, **options)]
    if axis_count == 2:
        transforms = [Convert3DTo2DTransform(), *transforms, Convert2DTo3DTransform()]
    loader = create_loader(ComposeTransforms(transforms), window_shape, patch_shape, [case_shape], batch_size=3)
    loader.get_bbox = lambda *_: (start := np.random.randint(-4, 2, 3), start + window_shape)
    find_cells = (lambda *_: None) if is_dense else affine._find_boundary_cells
    batches = []
    with mock.patch.multiple(affine, _find_boundary_cells=find_cells, _CPU_CHUNK_VOXELS=999, _GPU_CHUNK_VOXELS=999):
        for source in (optimize_dataloader(loader), loader):
            seed_generators(seed)
            batches.append([source.generate_train_batch()])
    assert_batches_close(*batches, atol=5e-5)


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


@all_settings
def test_augment_batch_reads_no_value_and_launches_a_bounded_number_of_kernels(settings):
    """A tensor on the meta device has no values, so any operation that would synchronize with a GPU raises."""
    upstream = create_training_loader(**settings)
    upstream.batch_size = 40
    loader = optimize_dataloader(upstream)
    seed_generators(0)
    batch = loader.read_batch()
    batch["arguments"] = replace(batch["arguments"], buffer=batch["arguments"].buffer.to("meta"))
    with OperatorCounter() as counter:
        assert loader.augment_batch(batch, CPU)["data"].is_meta
    assert counter.count < 200


@requires_cuda
@all_settings
def test_patch_loader_matches_upstream_on_cuda_without_synchronizing(settings):
    loader = create_training_loader(**settings)
    iterator = SeededBatchIterator(optimize_dataloader(loader), (1,), range(20), 2, torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual_batches = list(iterator)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    mismatches = []
    for actual, expected in zip(actual_batches, get_batches(loader, 20), strict=True):
        assert all(tensor.is_cuda for tensor in (actual["data"], *actual["target"]))
        mismatches.append((actual["data"].cpu() - expected["data"]).abs().flatten() > 2e-3)
        mismatches += [(a.cpu() != b).flatten() for a, b in zip(actual["target"], expected["target"], strict=True)]
    assert torch.cat(mismatches).float().mean() < 5e-5  # A GPU rounds coordinates differently, which breaks near ties.


class AddTen(ImageOnlyTransform):
    def _apply_to_image(self, img, **params):
        return img + 10


def sample_factor_from_image(image, channel):
    return 1 + float(image[channel].max())


CUSTOMIZATIONS = {
    "first": lambda steps: steps.insert(0, AddTen()),
    "middle": lambda steps: steps.insert(4, AddTen()),
    "last": lambda steps: steps.append(AddTen()),
    "elastic": lambda steps: vars(steps[0]).update(p_elastic_deform=1, elastic_deform_magnitude=(2, 3)),
    "callback": lambda steps: vars(steps[3].transform).update(multiplier_range=sample_factor_from_image),
    "setting": lambda steps: vars(steps[4].transform).update(preserve_range=False),
    "synchronized": lambda steps: [vars(step.transform).update(synchronize_channels=True) for step in steps[1:8]],
}


@pytest.mark.parametrize("customize", CUSTOMIZATIONS.values(), ids=CUSTOMIZATIONS)
def test_patch_loader_runs_custom_transforms(customize):
    loader = create_training_loader()
    default_batch = get_batches(loader, 1)[0]
    loader.transforms.transforms[2].transform.p_per_channel = 1  # Older releases cannot blur zero channels together.
    customize(loader.transforms.transforms)
    actual_batches = get_batches(optimize_dataloader(loader), 3)
    assert_batches_close(actual_batches, get_batches(loader, 3))
    assert not torch.allclose(actual_batches[0]["data"], default_batch["data"])


def test_patch_loader_can_be_pickled_for_a_spawned_worker():
    loader = optimize_dataloader(create_training_loader())
    restored = pickle.loads(pickle.dumps(loader))
    assert type(restored) is PatchLoader
    assert_batches_close(get_batches(restored, 1), get_batches(loader, 1), atol=0)
