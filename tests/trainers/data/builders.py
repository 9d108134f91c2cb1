"""nnU-Net's loader on random in-memory cases, and a comparison of batches."""

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_ext.trainers.data.seeded_loader import SeededBatchIterator
from nnunet_ext.trainers.data.transform_config import configure_transforms
from nnunet_ext.upstream import IS_NNUNET_2_9

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class RandomDataset:
    """Cases whose labels change at every voxel, so that ties and meetings of three labels are common."""

    def __init__(self, shapes, label_dtype=np.int8):
        generator = np.random.default_rng(0)
        self.cases = {
            f"case_{index}": (
                generator.normal(size=(2, *shape)).astype(np.float32),
                generator.integers(-1, 3, (1, *shape), label_dtype),
            )
            for index, shape in enumerate(shapes)
        }
        self.identifiers = list(self.cases)

    def load_case(self, key):
        arrays = (*(array.copy() for array in self.cases[key]), None)
        return arrays if IS_NNUNET_2_9 else (*arrays, {"class_locations": {}})


def create_loader(transforms, window_shape, patch_shape, case_shapes=((9, 20, 14), (16, 13, 25)), batch_size=5):
    label_manager = LabelManager({"background": 0, "organ": 1, "lesion": 2}, None)
    dataset = RandomDataset(case_shapes)
    return nnUNetDataLoader(dataset, batch_size, window_shape, patch_shape, label_manager, transforms=transforms)


def create_training_loader(patch_shape=(8, 12, 10), dummy_2d=False, statistics=None, mask_channel=None, **options):
    """nnU-Net's training transforms, each with a probability of one half. One output has no integer scale factor."""
    axes = tuple(range(len(patch_shape)))
    scales = [[1] * len(axes), [0.5] * len(axes), [0.7] * len(axes)]
    transforms = nnUNetTrainer.get_training_transforms(patch_shape, (-1, 1), scales, axes, dummy_2d, **options)
    configure_transforms(transforms, "nnU-Net's", statistics or {}, mask_channel)
    for step in transforms.transforms:
        vars(step).update(dict.fromkeys(vars(step).keys() & {"apply_probability", "p_rotation", "p_scaling"}, 0.5))
    window_shape = [size if dummy_2d and axis == 0 else size + 5 for axis, size in enumerate(patch_shape)]
    return create_loader(transforms, window_shape, patch_shape)


def get_batches(loader, count):
    return list(SeededBatchIterator(loader, (1,), range(count), 0, CPU))


def assert_batches_close(actual_batches, expected_batches, atol=2e-3):
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        assert list(actual["keys"]) == list(expected["keys"])
        torch.testing.assert_close(actual["data"], expected["data"], atol=atol, rtol=0)
        torch.testing.assert_close(actual["target"], expected["target"], atol=0, rtol=0)
