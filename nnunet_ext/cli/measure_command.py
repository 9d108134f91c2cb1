"""``nnunet-ext measure``: the tables and pages of ``predict`` for masks from any program."""

import argparse
from pathlib import Path

from nnunet_ext.cli import Commands
from nnunet_ext.cli.organs_option import add_organs_option


def add_parser(commands: Commands) -> None:
    summary = "measure the organs and lesions in existing masks"
    parser = commands.add_parser("measure", help=summary, description=summary)
    add = parser.add_argument
    add("-i", type=Path, required=True, metavar="SCANS", help="a scan, a directory of scans, or DICOM")
    add("-m", type=Path, required=True, metavar="MASKS", help="a mask, or a directory of masks named after the cases")
    add("-o", type=Path, required=True, metavar="DIR", help="the directory for pages and tables")
    add("-djfile", type=Path, metavar="FILE", help="the dataset.json that names the labels; default: that of the masks")
    add("--series", nargs="+", action="extend", metavar="TEXT", help="DICOM by number, modality, case or description")
    add_organs_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from nnunet_ext.inference.measure import write_measurements

    failures = write_measurements(
        arguments.i, arguments.m, arguments.o, arguments.djfile, organs=arguments.organs, series=arguments.series or ()
    )
    print(f"{f'{len(failures)} failed. ' if failures else ''}See {arguments.o / 'index.html'}")
    return 1 if failures else 0
