"""``nnunet-ext export``: save a trained model as a zip to share, or as an ONNX graph."""

import argparse
from pathlib import Path

from nnunet_ext.cli import Commands
from nnunet_ext.cli.model_arguments import add_model_arguments, load_selected_models
from nnunet_ext.utils.errors import UserError


def add_parser(commands: Commands) -> None:
    summary = "save a trained model as a zip to share, or as ONNX"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument(
        "-o", type=Path, required=True, metavar="FILE", help="the file to create: FILE.zip or FILE.onnx"
    )
    add_model_arguments(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from nnunet_ext.inference.export import export

    path, (model, *others) = arguments.o, load_selected_models(arguments)
    if others:
        raise UserError(f"Expected one model, got {1 + len(others)}. Export each separately, and pass all to predict.")
    if (difference := export(model, path)) is None:
        print(f"Wrote {path}. Run it with: nnunet-ext predict -m {path} -i INPUT -o DIR")
    else:
        print(f"Wrote {path} and {path.with_suffix('.json')}. Its logits are within {difference:.1e} of torch's.")
