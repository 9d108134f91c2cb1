"""``nnunet-ext doctor``."""

import argparse

from nnunet_ext.cli import Commands
from nnunet_ext.trainers.name_parser import MAIN_TRAINERS


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine, and time each network beside nnU-Net's",
        description="Check the installation and the device, and time each network for a few steps, without data.",
    )
    add = parser.add_argument
    add("-d", metavar="ID", help="a preprocessed dataset: also time its loader, and estimate the time of a fold")
    add("-c", default="3d_fullres", metavar="CONFIG", help="the configuration (default: %(default)s)")
    add("-p", default="nnUNetPlans", metavar="PLANS", help="the plans of the dataset (default: %(default)s)")
    add("-tr", nargs="+", default=MAIN_TRAINERS, metavar="TRAINER", help="the trainers (default: the main five)")
    add("--patch", type=int, nargs="+", metavar="N", help="the patch size (default: the plans', or less on a CPU)")
    add("-device", choices=("cuda", "cpu", "mps"), help="the device (default: the first available one)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from nnunet_ext.doctor.run import run_doctor

    options = {"trainers": arguments.tr, "patch": arguments.patch, "device": arguments.device}
    return int(bool(run_doctor(arguments.d, arguments.c, arguments.p, **options).problems))
