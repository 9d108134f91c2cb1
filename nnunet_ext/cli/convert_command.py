"""``nnunet-ext convert``: converts a download or a cohort to a dataset in ``nnUNet_raw``."""

import argparse
from pathlib import Path

import nnunet_ext
from nnunet_ext.cli import Commands


def add_parser(commands: Commands) -> None:
    summary = "convert a public download or your own scans to an nnU-Net dataset"
    parser = commands.add_parser("convert", help=summary, description=summary)
    converters = parser.add_subparsers(title="sources", metavar="KIND", required=True)

    lits = _add_converter(converters, "lits", "LiTS liver CT: the official, Kaggle or Decathlon copy", 3)
    lits.add_argument("--without-ircadb", action="store_true", help="omit cases 28-47, which are 3D-IRCADb")
    ircadb = _add_converter(converters, "ircadb", "3D-IRCADb-01 liver CT", 103)
    for liver in (lits, ircadb):
        liver.add_argument(
            "--labels",
            choices=("liver-tumour", "liver", "tumour", "regions"),
            default="liver-tumour",
            help="two classes (default), the liver including its tumors, the tumors alone, or nested regions",
        )

    luna16 = _add_converter(converters, "luna16", "LUNA16 lung nodule CT", 116)
    luna16.add_argument(
        "--annotations", type=Path, metavar="CSV", help="the table of nodules (default: annotations.csv in a source)"
    )
    luna16.add_argument(
        "--lidc-xml", type=Path, metavar="PATH", help="LIDC-IDRI's XML, for contours instead of spheres"
    )
    luna16.add_argument("--lungs", action="store_true", help="add a lung mask as a second channel")

    figshare = _add_converter(converters, "figshare", "Figshare brain tumor MRI slices", 120, " -c 2d")
    figshare.add_argument(
        "--labels", choices=("types", "tumour"), default="types", help="three tumor types (default), or one class"
    )
    figshare.add_argument("--published-folds", action="store_true", help="use the folds in cvind.mat")

    summary = "your own scans (DICOM, NIfTI, NRRD, MHA, 3D TIFF) and masks (image files, DICOM SEG, RTSTRUCT)"
    _add_cohort_arguments(_add_converter(converters, "folder", summary, 500, ""))


def _add_converter(
    converters: Commands, name: str, summary: str, dataset_id: int, plan_flags: str = " -c 3d_fullres"
) -> argparse.ArgumentParser:
    """Add a subcommand that calls ``nnunet_ext.convert_<name>``. The ``dest`` of each argument is a keyword of it."""

    def run(arguments: argparse.Namespace) -> None:
        keywords = {key: value for key, value in vars(arguments).items() if key != "run"}
        if getattr(nnunet_ext, f"convert_{name}")(**keywords):
            print(f"Next: nnUNetv2_plan_and_preprocess -d {arguments.number}{plan_flags}")

    parser = converters.add_parser(name, help=summary, description=f"Convert {summary}.")
    add_argument = parser.add_argument
    add_argument("sources", nargs="+", type=Path, metavar="SOURCE", help="directories, zip archives or files to search")
    add_argument(
        "-d", dest="number", type=int, default=dataset_id, metavar="ID", help=f"new dataset ID (default: {dataset_id})"
    )
    add_argument("-np", dest="threads", type=int, metavar="N", help="cases converted concurrently (default: up to 4)")
    parser.set_defaults(run=run)
    return parser


def _add_cohort_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the pairing and write nothing; start with this")
    parser.add_argument("--name", default="Cohort", help="the name of the dataset (default: %(default)s)")
    parser.add_argument(
        "--labels",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=SOURCE",
        help="each label with its mask values or structure names, as in liver=1 tumor=2,5-7 or liver=Liver "
        "'tumor=GTV*'. Where labels overlap, the later one wins. 'background=*' discards all others, and ignore=... "
        "marks unannotated voxels",
    )
    parser.add_argument(
        "--masks",
        nargs="+",
        action="extend",
        type=Path,
        default=[],
        metavar="PATH",
        help="the paths of the masks (default: files with a word such as mask, label or seg in their path)",
    )
    parser.add_argument(
        "--channels", nargs="+", default=[], metavar="NAME", help="such as T1 T2 (default: one, named by its modality)"
    )
    parser.add_argument(
        "--series", nargs="+", default=[], metavar="TEXT", help="DICOM series by number, modality, case or description"
    )
    parser.add_argument(
        "--patient",
        dest="patient_pattern",
        metavar="REGEX",
        help="matches the patient in a scan's path; a patient's scans share a fold "
        "(default: the source's groups.csv, the DICOM patient ID, or the path if it is unambiguous)",
    )
    parser.add_argument(
        "--groups", type=Path, metavar="CSV", help="a table with the columns case and patient, instead of --patient"
    )
    parser.add_argument(
        "--test-share",
        type=float,
        metavar="FRACTION",
        help="hold out this fraction of the patients, such as 0.2, for testing; 0 trains on all cases "
        "(default: hold out the scans in imagesTs or with the word test in their path)",
    )
    parser.add_argument("--allow-empty", action="store_true", help="keep cases with none of the requested structures")
    parser.add_argument(
        "--skip-unpaired", action="store_true", help="omit scans without a mask and masks without a scan"
    )
