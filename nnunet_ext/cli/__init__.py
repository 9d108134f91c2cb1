"""The ``nnunet-ext`` program.

Each command is a module with ``add_parser(commands)``, which sets ``run`` to a function from the parsed arguments to
an exit status (or None). Those modules import slow dependencies inside ``run``, so that ``--help`` is fast.
"""

import argparse
import importlib
import io
import logging
import sys
from collections.abc import Sequence

from nnunet_ext import __version__
from nnunet_ext.utils.errors import UserError

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
_COMMANDS = (
    "demo",
    "doctor",
    "list",
    "convert",
    "lungs",
    "preprocess",
    "predict",
    "measure",
    "evaluate",
    "benchmark",
    "export",
)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nnunet-ext", description="More networks, datasets and speed for nnU-Net.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}_command").add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows code page cannot encode every file name.
    logger, handler = logging.getLogger("nnunet_ext"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        return arguments.run(arguments) or 0
    except (UserError, OSError) as error:
        print(f"nnunet-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nnunet-ext: interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
