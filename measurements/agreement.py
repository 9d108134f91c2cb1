"""How well the agreement between folds and mirrorings ranks the true Dice of held-out scans.

    python measurements/agreement.py train WORK_DIRECTORY    # about 12 minutes on one core; resumable
    python measurements/agreement.py score WORK_DIRECTORY

The patients of the small liver dataset are split into two halves. Each half is predicted by two small folds that were
trained and validated only on the other, so each of the 27 scans is held out once. To save time, tiles overlap only as
far as the scan's size requires.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from inputs import find_real_data
from measure import run_command
from scipy import stats

import nnunet_ext
from nnunet_ext.upstream.checkpoint_files import find_checkpoint

DATASET, TRAINER, FOLD_COUNT = "Dataset031_LiverSmall", "nnUNetTrainerFast_Muon_500steps", 2
PLAN = "-overwrite_target_spacing 5 3 3 --patch 24 48 48 --batch 2 --width 8"
PASSES = {"2 folds": (2, False), "1 fold, 8 mirrorings": (1, True), "2 folds, 8 mirrorings": (2, True)}


def split_patients(source: Path) -> list[list[list[str]]]:
    """Return two halves, each a list of patients with their cases, and with nearly equal numbers of cases."""
    patients: dict[str, list[str]] = {}
    for row in csv.DictReader((source / "groups.csv").read_text().splitlines()):
        patients.setdefault(row["patient"], []).append(row["case"])
    halves: list[list[list[str]]] = [[], []]
    for cases in patients.values():
        min(halves, key=lambda half: sum(map(len, half))).append(cases)
    return halves


def train_folds(source: Path, work: Path) -> None:
    """Folds 0 and 1 are trained on the first half, and 2 and 3 on the second. Each validates on a fifth of its half."""
    variables = {name: work / name for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    (raw := variables["nnUNet_raw"] / DATASET).mkdir(parents=True, exist_ok=True)
    for name in ("imagesTr", "labelsTr", "dataset.json"):
        if not (raw / name).exists():
            (raw / name).symlink_to(source / name)
    splits = [
        {
            subset: [
                case for index, cases in enumerate(half) for case in cases if (index % 5 == fold) == (subset == "val")
            ]
            for subset in ("train", "val")
        }
        for half in split_patients(source)
        for fold in range(FOLD_COUNT)
    ]
    (raw / "splits_final.json").write_text(json.dumps(splits))
    run_command(["nnunet-ext", "preprocess", "-d", 31, "-c", "3d_fullres", "-p", "small", *PLAN.split()], variables)
    for fold in range(len(splits)):
        if not (get_model_directory(work) / f"fold_{fold}" / "validation" / "summary.json").exists():
            argv = ["nnUNetv2_train", 31, "3d_fullres", fold, "-p", "small", "-tr", TRAINER, "-device", "cpu", "--c"]
            print(f"Fold {fold}: {run_command(argv, variables | {'nnUNet_n_proc_DA': 0}).seconds:.0f} s", flush=True)


def get_model_directory(work: Path) -> Path:
    return work / "nnUNet_results" / DATASET / f"{TRAINER}__small__3d_fullres"


def score_passes(source: Path, work: Path, fold_count: int, mirror: bool) -> dict[str, dict[str, tuple[float, float]]]:
    """Return (agreement, true Dice) by case and label. NaN stands for a value that is undefined."""
    scores: dict[str, dict[str, tuple[float, float]]] = {}
    for index, held_out in enumerate(reversed(split_patients(source))):
        folds = range(index * FOLD_COUNT, index * FOLD_COUNT + fold_count)
        if not all(find_checkpoint(get_model_directory(work) / f"fold_{fold}") for fold in folds):
            print(f"Folds {list(folds)} are not trained, so their held-out scans are omitted.")
            continue
        model = nnunet_ext.load_model(get_model_directory(work), folds)
        scans = {case: source / "imagesTr" / f"{case}_0000.nii.gz" for cases in held_out for case in cases}
        output = work / "masks" / f"half_{index}_folds_{fold_count}_mirror_{mirror}"
        masks = nnunet_ext.predict(scans, output, model, nnunet_ext.Settings(step_size=1, mirror=mirror)).masks
        for row in csv.DictReader((output / "volumes.csv").read_text().splitlines()):
            (value,) = model.dataset.labels.structures[row["label"]]
            paths = (masks[row["case"]], source / "labelsTr" / f"{row['case']}.nii.gz")
            predicted, true = (sitk.GetArrayFromImage(sitk.ReadImage(path)) == value for path in paths)
            total = predicted.sum() + true.sum()
            dice = 2 * (predicted & true).sum() / total if total else np.nan
            scores.setdefault(row["case"], {})[row["label"]] = float(row["agreement"] or "nan"), dice
    return scores


def print_correlation(title: str, pairs: np.ndarray) -> None:
    """The interval resamples scans, some of which are of one patient, so it is somewhat too narrow."""
    agreement, dice = pairs[np.isfinite(pairs).all(axis=1)].T
    resamples = np.random.default_rng(0).integers(len(dice), size=(2000, len(dice)))
    correlations = [stats.spearmanr(agreement[indices], dice[indices]).statistic for indices in resamples]
    low, high = np.nanpercentile(correlations, [2.5, 97.5])
    correlation = stats.spearmanr(agreement, dice).statistic
    print(
        f"  {title}: Spearman {correlation:.2f} ({low:.2f} to {high:.2f}), {len(dice)} scans, "
        f"mean Dice {dice.mean():.2f}, mean agreement {agreement.mean():.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("train", "score"))
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    source, work = find_real_data(DATASET), arguments.work.resolve()
    if arguments.step == "train":
        train_folds(source, work)
        return
    for title, (fold_count, mirror) in PASSES.items():
        scores = score_passes(source, work, fold_count, mirror)
        table = np.array([list(labels.values()) for labels in scores.values()])  # (case, label, 2)
        print(title)
        for index, label in enumerate(next(iter(scores.values()))):
            print_correlation(label, table[:, index])
        print_correlation("mean over all labels", np.nanmean(table, axis=1))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
