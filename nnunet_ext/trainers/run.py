"""Training from Python: the equivalent of ``nnUNetv2_train``."""

from collections.abc import Sequence
from pathlib import Path

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.acceleration.devices import select_device
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.trainers.model_summary import read_preprocessed_plans
from nnunet_ext.trainers.registry import find_trainer, register_trainer
from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from nnunet_ext.upstream.training_api import train_fold
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath
from nnunet_ext.utils.paths import find_dataset_directory, get_root_directory


def train(
    dataset: int | str,
    configuration: str,
    folds: int | str | Sequence[int | str],
    trainer: str | type[nnUNetTrainer] = "nnUNetTrainerFast",
    *,
    plans: str = "nnUNetPlans",
    pretrained_weights: StrPath | None = None,
    resume: bool = False,
    save_probabilities: bool = False,
    device: str | None = None,
    gpu_count: int = 1,
) -> Path:
    """Train and validate ``folds`` in sequence, in this process, as ``nnUNetv2_train`` does.

    Args:
        dataset: The ID or name of a preprocessed dataset.
        configuration: A configuration of the plans, such as ``"3d_fullres"``.
        folds: A fold index, ``"all"`` for one fold with every case, or a sequence of those.
        trainer: A trainer name, or a class whose name starts with ``nnUNetTrainer``. A class that is in no directory
            of ``nnUNet_extTrainer`` is found only in this process, by ``predict`` too.
        plans: The name of the plans.
        pretrained_weights: A checkpoint that initializes each new fold.
        resume: Whether a fold that has a checkpoint continues from it. A finished fold is only validated again.
        save_probabilities: Whether the validation also saves probabilities, as ``--npz`` does.
        device: ``"cuda"``, ``"mps"`` or ``"cpu"``. The default is the first of them that is available.
        gpu_count: The number of GPUs that share each batch. More than 1 requires ``trainer`` to be a name.

    Returns:
        The results directory ``TRAINER__PLANS__CONFIGURATION``, which ``evaluate``, ``predict`` and ``export`` accept.

    Raises:
        UserError: If the dataset, plans, configuration, trainer, device or ``pretrained_weights`` does not exist, a
            fold has a checkpoint and ``resume`` is false, or the trainer's safeguards reject the run.
    """
    fold_names = [str(fold) for fold in ([folds] if isinstance(folds, int | str) else folds)]
    if not fold_names or not all(fold == "all" or fold.isdecimal() for fold in fold_names):
        raise UserError(f"folds is {folds!r}; expected a fold index, 'all', or a sequence of those.")
    weights_path = Path(pretrained_weights).expanduser() if pretrained_weights else None
    if weights_path and not weights_path.is_file():
        raise UserError(f"pretrained_weights is {weights_path}, which is no file; expected a checkpoint.")
    torch_device = select_device(device)
    if gpu_count != 1 and (gpu_count < 1 or torch_device.type != "cuda" or not isinstance(trainer, str)):
        raise UserError(f"gpu_count is {gpu_count}; expected 1, or more with device 'cuda' and a trainer name.")
    plans_data, _ = read_preprocessed_plans(dataset, configuration, plans)
    if not isinstance(trainer, str):
        register_trainer(trainer)
        trainer = trainer.__name__

    # nnU-Net names the results after the class and after the name inside the plans file.
    model_name = ModelName(find_trainer(trainer).__name__, plans_data["plans_name"], configuration)
    dataset_name = find_dataset_directory("nnUNet_preprocessed", dataset).name
    model_directory = get_root_directory("nnUNet_results") / dataset_name / str(model_name)
    fold_directories = [model_directory / f"fold_{fold}" for fold in dict.fromkeys(fold_names)]
    if not resume and (trained := [directory for directory in fold_directories if list_checkpoints(directory)]):
        raise UserError(f"{trained[0]} has a checkpoint and resume is False. Pass resume=True, or delete that fold.")
    for directory in fold_directories:
        arguments = (trainer, plans, configuration)
        train_fold(directory, arguments, torch_device, gpu_count, weights_path, save_probabilities)
    return model_directory
