"""The final validation of a trained fold on a CPU, in one process and with nnU-Net's process pools.

    python measurements/final_validation.py DATASET CONFIG FOLD -tr TRAINER [-p PLANS]

Both use the same accelerated network, and rewrite the fold's validation directory.
"""

import argparse
import contextlib
import io
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.upstream import get_nnunet_version


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("config")
    parser.add_argument("fold", type=int)
    parser.add_argument("-tr", required=True)
    parser.add_argument("-p", default="nnUNetPlans")
    options = parser.parse_args()
    with contextlib.redirect_stdout(io.StringIO()):
        arguments = (options.dataset, options.config, options.fold, options.tr, options.p)
        trainer = get_trainer_from_args(*arguments, device=torch.device("cpu"))
        maybe_load_checkpoint(trainer, False, True)
    for title, trainer_class in {"nnunet-ext": type(trainer), f"nnU-Net {get_nnunet_version()}": nnUNetTrainer}.items():
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            trainer_class.perform_actual_validation(trainer)
        print(f"{title}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
