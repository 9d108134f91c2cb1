"""nnU-Net's own commands with nnunet-ext's trainers, compared with nnU-Net's trainer.

    python measurements/upstream_commands.py train      complete 40-step runs on Hippocampus, validation included
    python measurements/upstream_commands.py predict    nnUNetv2_predict on the liver plan, on part of the liver scan

Prediction uses untrained weights, which cost the same time, and nnU-Net's default flags.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from inputs import find_real_data, load_liver_case
from measure import print_machine, run_command

from nnunet_ext.trainers.reference_plans import create_liver_plans


def compare_commands(commands: dict[str, list[object]], roots: dict[str, Path]) -> None:
    baseline = None
    for name, argv in commands.items():
        usage = run_command(argv, roots)
        baseline = baseline or usage
        print(f"{name:28}{usage.seconds:7.1f} s ({baseline.seconds / usage.seconds:.2f}x)", flush=True)


def compare_training(roots: dict[str, Path], device: str, names: list[str]) -> None:
    shutil.copytree(find_real_data("Dataset004_Hippocampus"), roots["nnUNet_raw"] / "Dataset004_Hippocampus")
    run_command(["nnunet-ext", "preprocess", "-d", 4, "-c", "3d_fullres"], roots)
    compare_commands(
        {name: ["nnUNetv2_train", 4, "3d_fullres", 0, "-tr", name, "-device", device] for name in names}, roots
    )


def compare_prediction(roots: dict[str, Path], device: str, full_scan: bool) -> None:
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
    from predict_small_model import write_model

    from nnunet_ext.imaging.reading import write_image

    (scan, _), scans = load_liver_case(), roots["nnUNet_raw"] / "new"
    write_image(scan if full_scan else scan[60:258, 140:338, 30:110], scans / "liver_0000.nii.gz")  # four tiles
    plans, commands = PlansManager(create_liver_plans()), {}
    for name in ("nnUNetTrainer", "nnUNetTrainerTGUNet"):
        model = roots["nnUNet_results"] / "Dataset003_Liver" / f"{name}__nnUNetPlans__3d_fullres"
        build = recursive_find_trainer_class_by_name(name).build_network_architecture
        network = build(plans, plans.get_configuration("3d_fullres"), 1, 3, enable_deep_supervision=False)
        write_model(model, plans.plans, network, 3, name, mirror=True)
        model_flags = ["-d", 3, "-c", "3d_fullres", "-f", 0, "-tr", name]
        commands[name] = ["nnUNetv2_predict", "-i", scans, "-o", model / "masks", *model_flags, "-device", device]
    compare_commands(commands, roots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["train", "predict"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--whole", action="store_true", help="predict the whole scan: over an hour on two cores")
    names = [f"nnUNetTrainer{network}_40steps" for network in ("", "Fast", "TGUNet")]
    parser.add_argument("-tr", nargs="+", default=names, help="the trainers to train; ratios are to the first")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temp_directory:
        roots = {name: Path(temp_directory, name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        for root in roots.values():
            root.mkdir()
        if options.work == "train":
            compare_training(roots, options.device, options.tr)
        else:
            compare_prediction(roots, options.device, options.whole)


if __name__ == "__main__":
    main()
