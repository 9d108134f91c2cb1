"""Store models as this version writes them, for test_stored_models.py. An existing zip is never replaced.

    python -m tests.trainers.stored.add [TRAINER...]

By default it adds one for each network, with the first unused seed. A TRAINER's name has ``_4steps_seed<N>``.
"""

import io
import itertools
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from nnunet_ext.formats.fold_record import FOLD_RECORD_FILE
from nnunet_ext.trainers.name_parser import NETWORKS
from nnunet_ext.upstream.checkpoint_files import LATEST_CHECKPOINT, find_checkpoint
from tests.trainers.cohort import interrupt_training, make_cohort, make_trainer
from tests.trainers.test_stored_models import DATASET_OPTIONS, STORED_DIRECTORY, compute_upstream_logits


def find_unused_name(network):
    prefix = f"nnUNetTrainer{network}"
    seed = next(seed for seed in itertools.count() if not any(STORED_DIRECTORY.glob(f"{prefix}_*_seed{seed}.zip")))
    return f"{prefix}_4steps_seed{seed}"


def store_model(name):
    interrupt_training(trainer := make_trainer(name), 2)  # This leaves steps for the test to resume.
    directory, logits = Path(trainer.output_folder_base), io.BytesIO()
    checkpoint = find_checkpoint(directory / "fold_0", LATEST_CHECKPOINT)
    np.save(logits, compute_upstream_logits(checkpoint).numpy())
    with zipfile.ZipFile(STORED_DIRECTORY / f"{name}.zip", "x", zipfile.ZIP_DEFLATED) as archive:
        for member in ("plans.json", "dataset.json", f"fold_0/{checkpoint.name}", f"fold_0/{FOLD_RECORD_FILE}"):
            archive.write(directory / member, member)
        archive.writestr("logits.npy", logits.getvalue())
    print(f"Stored {archive.filename}")


def main(names):
    for name in names:
        if "_4steps_seed" not in name or (STORED_DIRECTORY / f"{name}.zip").exists():
            sys.exit(f"{name} is already stored, or does not end in _4steps_seed<N>.")
    with tempfile.TemporaryDirectory() as root:
        directories = {name: Path(root, name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
        os.environ.update({name: str(directory) for name, directory in directories.items()})
        os.environ.update(NNUNET_EXT_FLOAT32="1", nnUNet_n_proc_DA="0")
        make_cohort(directories, **DATASET_OPTIONS)
        for name in names or map(find_unused_name, NETWORKS):
            store_model(name)


if __name__ == "__main__":
    main(sys.argv[1:])
