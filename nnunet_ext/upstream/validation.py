"""nnU-Net's final validation, assembled from its own functions, in one process.

``perform_actual_validation`` spawns sixteen processes that each import torch. They keep a GPU from waiting for the
resampling, but on a CPU they only compete with the network for cores.
"""

from pathlib import Path

import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.upstream import IS_NNUNET_2_9


def validate_in_process(trainer: nnUNetTrainer, save_probabilities: bool) -> None:
    """Write the files and log lines of ``perform_actual_validation``. Cascade stages and DDP are not supported."""
    plans, configuration, dataset_json = trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json
    directory, labels = Path(trainer.output_folder, "validation"), trainer.label_manager
    directory.mkdir(exist_ok=True)
    trainer.set_deep_supervision_enabled(False)
    predictor = nnUNetPredictor(perform_everything_on_device=False, device=trainer.device, allow_tqdm=False)
    name, mirror_axes = type(trainer).__name__, trainer.inference_allowed_mirroring_axes
    predictor.manual_initialization(trainer.network, plans, configuration, None, dataset_json, name, mirror_axes)
    dataset = trainer.get_tr_and_val_datasets()[1]
    for case in dataset.identifiers:
        trainer.print_to_log_file(f"predicting {case}")
        image, *entries = dataset.load_case(case)
        properties = dataset.get_properties(case) if IS_NNUNET_2_9 else entries[-1]
        logits = predictor.predict_sliding_window_return_logits(torch.tensor(image[:]))
        arguments = (properties, configuration, plans, dataset_json, str(directory / case), save_probabilities)
        export_prediction_from_logits(logits, *arguments, num_threads_torch=torch.get_num_threads())
    trainer.set_deep_supervision_enabled(trainer.enable_deep_supervision)

    summary = compute_metrics_on_folder(
        str(Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")),
        str(directory),
        str(directory / "summary.json"),
        plans.image_reader_writer_class(),
        dataset_json["file_ending"],
        labels.foreground_regions if labels.has_regions else labels.foreground_labels,
        labels.ignore_label,
        num_processes=1,
    )
    for label, means in summary["mean"].items():
        trainer.logger.log_summary(f"final_val/class_{label}_dice", means["Dice"])
    trainer.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
    trainer.print_to_log_file("Validation complete")
    trainer.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])
