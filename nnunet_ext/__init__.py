"""A plugin for nnU-Net v2. Each command of ``nnunet-ext`` is a function here.

``nnunet_ext.pth`` imports this module at every interpreter start, so all but ``os`` is imported on first use.
"""

import os

__version__ = "0.2.0"

TYPE_CHECKING = False  # Editors and type checkers take it to be true, and ``typing`` is slow to import.
if TYPE_CHECKING:
    from nnunet_ext.benchmark.run import run_benchmark
    from nnunet_ext.dataset_conversion.directory import convert_folder
    from nnunet_ext.dataset_conversion.figshare import convert_figshare
    from nnunet_ext.dataset_conversion.ircadb import convert_ircadb
    from nnunet_ext.dataset_conversion.lits import convert_lits
    from nnunet_ext.dataset_conversion.luna16 import convert_luna16
    from nnunet_ext.demo.run import run_demo
    from nnunet_ext.doctor.run import run_doctor
    from nnunet_ext.evaluation.evaluate import evaluate
    from nnunet_ext.formats.plan_constraints import Budget
    from nnunet_ext.inference.export import export
    from nnunet_ext.inference.jobs.lung_masks import write_lung_masks
    from nnunet_ext.inference.measure import measure, write_measurements
    from nnunet_ext.inference.model import load_model
    from nnunet_ext.inference.predict import predict
    from nnunet_ext.inference.segment import segment
    from nnunet_ext.inference.settings import Settings
    from nnunet_ext.preprocessing.dataset import preprocess_dataset as preprocess
    from nnunet_ext.trainers.model_summary import list_trainers
    from nnunet_ext.trainers.run import train
    from nnunet_ext.utils.errors import UserError

_API = {
    "convert_lits": "dataset_conversion.lits.convert_lits",
    "convert_ircadb": "dataset_conversion.ircadb.convert_ircadb",
    "convert_luna16": "dataset_conversion.luna16.convert_luna16",
    "convert_figshare": "dataset_conversion.figshare.convert_figshare",
    "convert_folder": "dataset_conversion.directory.convert_folder",
    "write_lung_masks": "inference.jobs.lung_masks.write_lung_masks",
    "preprocess": "preprocessing.dataset.preprocess_dataset",
    "Budget": "formats.plan_constraints.Budget",
    "list_trainers": "trainers.model_summary.list_trainers",
    "train": "trainers.run.train",
    "load_model": "inference.model.load_model",
    "segment": "inference.segment.segment",
    "predict": "inference.predict.predict",
    "measure": "inference.measure.measure",
    "write_measurements": "inference.measure.write_measurements",
    "Settings": "inference.settings.Settings",
    "export": "inference.export.export",
    "evaluate": "evaluation.evaluate.evaluate",
    "run_benchmark": "benchmark.run.run_benchmark",
    "run_doctor": "doctor.run.run_doctor",
    "run_demo": "demo.run.run_demo",
    "UserError": "utils.errors.UserError",
}
__all__ = ["register", *_API]


def __getattr__(name: str) -> object:
    if name not in _API:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    module, _, attribute = _API[name].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])


def register() -> None:
    """Let nnU-Net find nnunet-ext's trainers, by appending one directory to ``nnUNet_extTrainer``.

    This runs automatically when Python starts. Call it again after your program has overwritten that variable.
    """
    discovery_directory = os.path.join(os.path.dirname(os.path.abspath(__file__)), "discovery")
    entries = os.environ.get("nnUNet_extTrainer", "").split(os.pathsep)
    user_directories = [entry for entry in entries if entry not in ("", discovery_directory)]
    # The user's directories come first, so that their names take precedence.
    os.environ["nnUNet_extTrainer"] = os.pathsep.join([*user_directories, discovery_directory])
