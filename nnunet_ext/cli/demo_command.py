"""``nnunet-ext demo``."""

import argparse
import itertools
from pathlib import Path

from nnunet_ext.cli import Commands
from nnunet_ext.utils.errors import UserError

DEFAULT_DIRECTORY = "nnunet-ext-demo"


def add_parser(commands: Commands) -> None:
    summary = "train TGU-Net on synthetic CT scans and segment new ones, in minutes and without a GPU"
    parser = commands.add_parser("demo", help=summary, description=summary)
    output_help = f"a new or empty output directory (default: ./{DEFAULT_DIRECTORY}, numbered if that exists)"
    parser.add_argument("-o", type=Path, metavar="DIR", help=output_help)
    parser.set_defaults(run=_run_command)


def _run_command(arguments: argparse.Namespace) -> None:
    from nnunet_ext.demo.run import EXPECTED_DICE, TEST_SEEDS, run_demo

    names = (DEFAULT_DIRECTORY if index == 1 else f"{DEFAULT_DIRECTORY}-{index}" for index in itertools.count(1))
    result = run_demo(arguments.o or next(Path(name) for name in names if not Path(name).exists()))
    print(f"Mean Dice on {len(TEST_SEEDS)} test phantoms (synthetic data, not representative of real scans)")
    for structure, score in result.dice.items():
        print(f"  {structure:<7}{score:.3f}")
    print(f"Overlay, with the reference tinted and the prediction outlined: {result.overlay_path}")
    if any(result.dice[structure] < minimum for structure, minimum in EXPECTED_DICE.items()):
        expected = " and ".join(f"{minimum} for the {structure}" for structure, minimum in EXPECTED_DICE.items())
        raise UserError(
            f"Expected a mean Dice of at least {expected}. Run again with NNUNET_EXT_FLOAT32=1, and report this with "
            f"the logs in {result.overlay_path.parent}."
        )
