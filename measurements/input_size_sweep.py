"""Every command and its Python function, on a tenth of a typical input and on ten times one: time and memory.

    python measurements/input_size_sweep.py WORK [ROW...] [--scales 0.1 1 10]

A typical input is one CT scan of 512 x 512 x 150, made by stretching 3D-IRCADb's patient 17, or 300 Figshare slices.
The scale multiplies the slices, so that the largest input is one very long scan. `report` has 100 small cases, and
`predict` a network of two narrow stages. A function's time excludes the imports.
"""

import argparse
import io
import logging
import shutil
import sys
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

from measure import print_machine, run_command

import nnunet_ext

SLICES, FIGSHARE_SLICES, REPORT_CASES = 150, 300, 100
EVERY_TILE_ONCE = nnunet_ext.Settings(step_size=1)


class Row(NamedTuple):
    """A command's arguments, and the same as a call of a name in ``nnunet_ext``."""

    command: str
    function: str
    arguments: tuple
    options: dict | None = None


def create_evaluation_row(directory: str) -> Row:
    reference, *predictions = (f"{directory}/{name}" for name in ("truth", "first", "second"))
    return Row(f"evaluate {reference} {' '.join(predictions)} -o out", "evaluate", (reference, predictions, "out"))


def create_prediction_row(source: str) -> Row:
    arguments = (source, "out", "model", EVERY_TILE_ONCE)
    return Row(f"predict -m model -i {source} -o out -step_size 1", "predict", arguments)


ROWS = {
    **{
        kind: Row(f"convert {kind} {kind}", f"convert_{kind}", (kind,))
        for kind in ("lits", "ircadb", "luna16", "figshare")
    },
    "folder": Row("convert folder lits --labels liver tumour", "convert_folder", ("lits", ["liver", "tumour"])),
    "lungs": Row("lungs -i scans -o out", "write_lung_masks", ("scans", "out")),
    "preprocess": Row("preprocess -d 7 -c 3d_fullres", "preprocess", (7, ["3d_fullres"])),
    "budget": Row(
        "preprocess -d 7 -c 3d_fullres -p fit -gpu_memory_target 4 --for nnUNetTrainerTGUNet",
        "preprocess",
        (7, ["3d_fullres"]),
        {"plans_name": "fit", "budget": nnunet_ext.Budget(gigabytes=4, trainer="nnUNetTrainerTGUNet")},
    ),
    "predict": create_prediction_row("scans"),
    "segment": create_prediction_row("scans")._replace(
        function="segment", arguments=("scans/liver_0000.nii.gz", "model", EVERY_TILE_ONCE)
    ),
    "ensemble": Row(
        "predict -m model -m other -i scans -o out -step_size 1",
        "predict",
        ("scans", "out", ["model", "other"], EVERY_TILE_ONCE),
    ),
    "predict-dicom": create_prediction_row("dicom"),
    "evaluate": create_evaluation_row("masks"),
    "report": create_evaluation_row("many"),
}


def write_dicom(work_directory: Path, rows: list[int], step: float) -> None:
    """Patient 17's zips with its slices ``rows``, ``step`` millimeters apart."""
    import pydicom
    from inputs import PATIENT, find_real_data

    patient = work_directory / "ircadb" / "3Dircadb1.17"
    patient.mkdir(parents=True)
    for name, prefixes in {"PATIENT_DICOM": [""], "MASKS_DICOM": ["liver/", "livertumor/"]}.items():
        source = zipfile.ZipFile(find_real_data(PATIENT) / f"{name}.zip")
        with source, zipfile.ZipFile(patient / f"{name}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
            for prefix in prefixes:
                stem = next(n for n in source.namelist() if n.startswith(f"{name}/{prefix[:-1]}") and "image_" in n)
                for index, row in enumerate(rows):
                    dataset = pydicom.dcmread(source.open(f"{stem.rpartition('_')[0]}_{row}"))
                    dataset.ImagePositionPatient, dataset.InstanceNumber = [0, 0, round(index * step, 4)], index
                    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
                    dataset.save_as(content := io.BytesIO())
                    target.writestr(f"{name}/{prefix}image_{index}", content.getvalue())
    shutil.unpack_archive(patient / "PATIENT_DICOM.zip", work_directory / "dicom")


def write_inputs(work_directory: Path, scale: float) -> None:
    import numpy as np
    import SimpleITK as sitk
    import torch
    from inputs import find_real_data
    from predict_small_model import build_planned_network, create_small_plans, write_model

    from nnunet_ext.imaging.reading import read_image, write_image

    write_dicom(work_directory, np.linspace(0, 118, round(SLICES * scale)).round().astype(int).tolist(), 1.25)
    run_command(
        ["nnunet-ext", "convert", "ircadb", work_directory / "ircadb", "-d", 7],
        {"nnUNet_raw": work_directory / "given"},
    )
    dataset = work_directory / "given" / "Dataset007_IRCADb"
    scan, mask = (read_image(next((dataset / subdirectory).iterdir())) for subdirectory in ("imagesTr", "labelsTr"))
    images = {"lits/volume-1.nii": scan, "lits/segmentation-1.nii": mask, "scans/liver_0000.nii.gz": scan}
    for shift, name in enumerate(("truth", "first", "second")):
        images[f"masks/{name}/liver.nii.gz"] = sitk.CyclicShift(mask, [2 * shift, shift, 0])
    for name, image in images.items():
        write_image(image, work_directory / name)
    (work_directory / "luna16").mkdir()
    sitk.WriteImage(scan, work_directory / "luna16" / "1.1.mhd")
    (work_directory / "luna16" / "annotations.csv").write_text(
        "seriesuid,coordX,coordY,coordZ,diameter_mm\n1.1,99,99,9,9\n"
    )

    slices = sorted(find_real_data("figshare").glob("[0-9]*.mat"))
    (work_directory / "figshare").mkdir()
    for index in range(round(FIGSHARE_SLICES * scale)):
        (work_directory / "figshare" / f"{index + 1}.mat").symlink_to(slices[index % len(slices)])
    labels = sorted((find_real_data("Dataset004_Hippocampus") / "labelsTr").iterdir())
    for index in range(round(REPORT_CASES * scale)):
        small = read_image(labels[index % len(labels)])
        for shift, name in enumerate(("truth", "first", "second")):
            write_image(sitk.CyclicShift(small, [shift, 0, 0]), work_directory / "many" / name / f"{index}.nii.gz")

    plans = create_small_plans(kernel_size=1)
    network = build_planned_network(plans, 3)
    with torch.no_grad():
        network.decoder.seg_layers[-1].bias[0] += 1
    for name in ("other", "model"):
        write_model(work_directory / name, plans, network, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="keeps the inputs, about 5 GB")
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--scales", nargs="+", type=float, default=[0.1, 1, 10])
    parser.add_argument("--call", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        logging.disable()
        row = ROWS[options.rows[0]]
        function = getattr(nnunet_ext, row.function)
        start = time.perf_counter()
        function(*row.arguments, **row.options or {})
        print(time.perf_counter() - start)
        return

    print_machine()
    work_directories = [options.work.resolve() / f"{scale:g}" for scale in options.scales]
    for work_directory, scale in zip(work_directories, options.scales, strict=True):
        if not (work_directory / "model").exists():
            write_inputs(work_directory, scale)
    for argv in ("--help", "list"):
        print(f"{argv}: {run_command(['nnunet-ext', argv]).seconds:.2f} s")
    for name in options.rows:
        cells = []
        for work_directory in work_directories:
            roots = dict.fromkeys(("nnUNet_preprocessed", "nnUNet_results"), work_directory / "out")
            roots["nnUNet_raw"] = work_directory / ("given" if ROWS[name].function == "preprocess" else "out")
            usages = []
            for argv in (
                ["nnunet-ext", *ROWS[name].command.split()],
                [sys.executable, __file__, work_directory, name, "--call"],
            ):
                usages.append(run_command(argv, roots, work_directory))
                shutil.rmtree(work_directory / "out", ignore_errors=True)
            function = float(usages[1].output.split()[-1])
            cells.append(f"{usages[0].seconds:.1f} s ({function:.1f}), {usages[0].peak_bytes / 1e9:.2f} GB")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
