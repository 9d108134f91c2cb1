"""The ``--organs`` option of ``predict``, ``measure``, ``evaluate`` and ``benchmark``."""

import argparse


def add_organs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--organs",
        nargs="*",
        metavar="ORGAN[:LESION,...]",
        help="the labels that are organs, each optionally with the lesion labels inside it; no value means none "
        "(default: inferred from the label names and the masks)",
    )
