"""``nnunet-ext lungs``: a lung mask for each chest CT."""

import argparse
from pathlib import Path

from nnunet_ext.cli import Commands


def add_parser(commands: Commands) -> None:
    summary = "compute lung masks that include the nodules on the lung wall"
    parser = commands.add_parser("lungs", help=summary, description=summary)
    parser.add_argument(
        "-i", type=Path, required=True, metavar="INPUT", help="a CT scan, a directory of scans, or DICOM"
    )
    parser.add_argument("-o", type=Path, required=True, metavar="DIR", help="the directory for <case>.nii.gz")
    parser.add_argument(
        "--channels",
        action="store_true",
        help="write scan and mask as <case>_0000 and <case>_0001, which nnUNetv2_predict needs for a --lungs model",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from nnunet_ext.inference.jobs.lung_masks import write_lung_masks

    return 1 if write_lung_masks(arguments.i, arguments.o, arguments.channels, arguments.overwrite) else 0
