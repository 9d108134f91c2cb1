"""``nnunet-ext predict``: segment scans with any nnU-Net model."""

import argparse
import sys
from pathlib import Path

from nnunet_ext.cli import Commands
from nnunet_ext.cli.model_arguments import StoreOnce, add_model_arguments, load_selected_models
from nnunet_ext.cli.organs_option import add_organs_option
from nnunet_ext.inference.settings import Settings
from nnunet_ext.utils.errors import UserError


def add_parser(commands: Commands) -> None:
    summary = "segment scans with any nnU-Net model"
    parser = commands.add_parser("predict", help=summary, description=summary)
    add = parser.add_argument
    add(
        "-i", type=Path, action=StoreOnce, required=True, metavar="INPUT", help="a scan, a directory of scans, or DICOM"
    )
    add("-o", type=Path, action=StoreOnce, metavar="DIR", help="the directory for masks, pages and tables")
    add("--series", nargs="+", action="extend", metavar="TEXT", help="DICOM by number, modality, case or description")
    add("--dry-run", action="store_true", help="list the cases and stop; needs no model")
    add("--fast", action="store_true", help="no mirroring, and overlapping tiles only where there may be foreground")
    add("--allow_non_hu", action="store_true", help="accept scans of another scale or modality than the model's")
    add("--orientation", metavar="CODE", help="of the training files, such as RAS; 'stored' reorients no scan")
    add("--no_report", action="store_true", help="write no measurements, plausibility checks, overlays or case pages")
    add_organs_option(parser)
    add_model_arguments(parser, "Several values of -m, -tr, -p or -c form an ensemble.")

    add = parser.add_argument_group("post-processing").add_argument
    add("--largest_component", action="store_true", help="keep the largest component of the foreground")
    add("--fill_holes", action="store_true", help="fill holes of up to 50,000 pixels in each slice")
    add("--no_postprocessing", action="store_true", help="skip what nnU-Net determined for this model")

    add = parser.add_argument_group("as in nnUNetv2_predict").add_argument
    add("-step_size", type=float, default=0.5, metavar="FRACTION", help="of a tile; default: %(default)s")
    add("--disable_tta", action="store_true", help="no mirroring")
    add("-device", choices=("cpu", "cuda", "mps"), help="default: the fastest available")
    add("--save_probabilities", action="store_true", help="for nnUNetv2_ensemble")
    add("--continue_prediction", "--c", action="store_true", help="keep every valid mask, whatever wrote it")
    add("-prev_stage_predictions", type=Path, metavar="DIR", help="default for a cascade: run its first stage")
    add("-num_parts", type=int, default=1, metavar="N", help="partition the cases among N calls")
    add("-part_id", type=int, default=0, metavar="I", help="the 0-based index of this call")
    add("--not_on_device", action="store_true", help="accumulate the logits in host memory")
    for flag in ("-npp", "-nps"):
        add(flag, type=int, metavar="N", help="accepted, without effect")
    add("--verbose", "--disable_progress_bar", action="store_true", help="accepted, without effect")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        return _list_cases(arguments)
    if arguments.o is None:
        raise UserError("The output directory (-o) is required, except with --dry-run.")
    settings = Settings(
        step_size=arguments.step_size,
        mirror=not arguments.disable_tta,
        fast=arguments.fast,
        device=arguments.device,
        sums_on_device=not arguments.not_on_device,
        save_probabilities=arguments.save_probabilities,
        model_postprocessing=not arguments.no_postprocessing,
        largest_component=arguments.largest_component,
        fill_holes=arguments.fill_holes,
        check_hounsfield=not arguments.allow_non_hu,
        orientation=arguments.orientation,
    )
    from nnunet_ext.inference.predict import predict

    outcome = predict(
        arguments.i,
        arguments.o,
        lambda: load_selected_models(arguments),
        settings,
        series=arguments.series or (),
        previous_stage=arguments.prev_stage_predictions,
        keep_existing=arguments.continue_prediction,
        part=(arguments.part_id, arguments.num_parts),
        organs=arguments.organs,
        report=not arguments.no_report,
    )
    counts = {"doubtful": len(outcome.doubts), "kept but not this model's": len(outcome.kept)}
    details = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    done = f"{len(outcome.masks)} done ({details})" if details else f"{len(outcome.masks)} done"
    print(f"{done}, {len(outcome.failures)} failed. See {arguments.o / 'index.html'}")
    return 1 if outcome.failures else 0


def _list_cases(arguments: argparse.Namespace) -> int:
    from nnunet_ext.inference.jobs.cases import find_cases

    raster_suffix = load_selected_models(arguments)[0].raster_suffix if arguments.m or arguments.d else None
    for case in find_cases(arguments.i, arguments.series or (), raster_suffix):
        # A description is free text that may name the patient, so it is shown on a terminal but kept out of logs.
        description = f" {case.series.description!r}" if case.series and sys.stdout.isatty() else ""
        note = (case.series.problem or case.series.note) if case.series else case.problem
        print(f"{case.name}\t{case.series or case.source}{description}" + (f"\t{note}" if note else ""))
    return 0
