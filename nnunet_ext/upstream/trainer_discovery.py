"""nnU-Net's search for a trainer class by name."""

import contextlib
import io
from collections.abc import Iterable
from pathlib import Path

from nnunetv2.training import nnUNetTrainer as trainer_package
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_ext.utils.errors import UserError


def find_trainer_class(name: str) -> type[nnUNetTrainer]:
    """Search nnU-Net's own trainers and then the directories in ``nnUNet_extTrainer``, as ``nnUNetv2_train`` does."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return recursive_find_trainer_class_by_name(name)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"nnU-Net finds no trainer {name}. Check the name, or add its directory to nnUNet_extTrainer."
        ) from error


def search_trainer_directories(name: str, directories: Iterable[Path]) -> type[nnUNetTrainer] | None:
    """Search nnU-Net's own trainers and then ``directories``, whose modules are unloaded again."""
    trainer = recursive_find_python_class(trainer_package.__path__[0], name, trainer_package.__name__)
    for directory in directories:
        trainer = trainer or recursive_find_python_class(
            str(directory), name, None, cleanup_imports_from_base_folder=True
        )
    return trainer if isinstance(trainer, type) and issubclass(trainer, nnUNetTrainer) else None
