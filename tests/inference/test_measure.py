"""``measure`` against analytic shapes, scikit-image and SimpleITK."""

import itertools
import json
import math
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import pdist
from skimage.measure import find_contours, regionprops

import nnunet_ext
from nnunet_ext.cli import main
from nnunet_ext.imaging.dicom import only_series
from nnunet_ext.imaging.dicom_seg import write_seg
from tests.imaging.builders import ORIENTATIONS, SECRET, make_ct_slices, make_image, save_dicom, save_image
from tests.inference.builders import read_table

LABELS = {"background": 0, "liver": 1, "tumor": 2}


def create_image(array, spacing):
    image = sitk.GetImageFromArray(array.astype(np.uint8) if array.dtype == bool else array)
    image.SetSpacing(spacing)
    return image


def measure_lesion(array, spacing):
    image = create_image(array, spacing)
    (lesion,) = nnunet_ext.measure(image, image, {"tumor": 1}).lesions
    return lesion


def make_ellipsoid(diameters, degrees, spacing):
    """The first two diameters are in the axial plane, rotated by ``degrees``. The center is on slice 10, from 0."""
    z, y, x = np.meshgrid(
        (np.arange(21) - 10) * spacing[2], *(np.arange(-40.3, 40, step) for step in spacing[1::-1]), indexing="ij"
    )
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    coordinates = (cosine * x + sine * y, cosine * y - sine * x, z)
    return sum((2 * axis / diameter) ** 2 for axis, diameter in zip(coordinates, diameters, strict=True)) <= 1


def make_liver(tumor_count=2):
    """Return a scan and a mask: a liver of 100 HU with tumors of 40 and 20 HU. Voxels are 0.75 mm^3."""
    mask, scan = np.zeros((10, 24, 36), np.uint8), np.full((10, 24, 36), -100, np.int16)
    mask[1:9, 2:22, 2:32], scan[1:9, 2:22, 2:32] = 1, 100
    for box, value in [(np.s_[2:5, 4:12, 4:24], 40), (np.s_[7, 18, 28], 20)][:tumor_count]:
        mask[box], scan[box] = 2, value
    return scan, mask


def save_segmentation(path, layers, names, corner=(0, 0, 0)):
    """Write a cropped ``.seg.nrrd`` as Slicer does, with one layer for each segment."""
    image = sitk.Compose(
        [make_image(layer.astype(np.uint8))[tuple(map(slice, corner, [None] * 3))] for layer in layers]
    )
    for index, name in enumerate(names):
        for key, value in {"Name": name, "Layer": index, "LabelValue": 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    return save_image(image, path)


def run_measure(scans, masks, output, *flags):
    return main(["measure", *map(str, ["-i", scans, "-m", masks, "-o", output, *flags])])


@pytest.fixture
def cohort(tmp_path):
    for name, tumor_count in (("a", 2), ("b", 0)):
        scan, mask = make_liver(tumor_count)
        save_image(scan, tmp_path / "scans" / f"{name}_0000.nii.gz")
        save_image(mask, tmp_path / "masks" / f"{name}.nii.gz")
    (tmp_path / "masks" / "dataset.json").write_text(json.dumps({"labels": LABELS}))
    return tmp_path / "scans", tmp_path / "masks", tmp_path / "out"


@pytest.mark.parametrize("spacing", [(0.5, 0.5, 5), (0.4, 0.8, 7.5)])
@pytest.mark.parametrize("degrees", [0, 30, 45, 110])
def test_measure_axes_match_ellipsoid(spacing, degrees):
    """It is longest along z, which RECIST does not measure."""
    lesion, pixel = measure_lesion(make_ellipsoid((60, 24, 80), degrees, spacing), spacing), max(spacing[:2])
    assert (lesion["long_axis_mm"], lesion["short_axis_mm"]) == pytest.approx((60, 24), abs=pixel)
    assert lesion["volume_ml"] == pytest.approx(math.pi / 6 * 60 * 24 * 80 / 1000, rel=0.02)
    assert (lesion["slice"], lesion["diameter_mm"]) == (11, pytest.approx((60 * 24 * 80) ** (1 / 3), rel=0.01))


def test_measure_short_axis_is_chord_and_not_width():
    """The long diagonal of this parallelogram is horizontal. Its width across that is 20 mm, and its chords 12.5."""
    y, x = np.mgrid[-12:12:0.1, -1:51:0.1]
    shape = (y <= x) & (y <= (50 - x) / 4) & (y >= -x / 4) & (y >= x - 50)
    lesion = measure_lesion(shape, (0.1, 0.1))
    assert (lesion["long_axis_mm"], lesion["short_axis_mm"]) == pytest.approx((50, 12.5), abs=0.3)
    assert lesion["area_mm2"] == pytest.approx(500, rel=0.02)


def test_measure_long_axis_does_not_span_separate_sections():
    """The two arms of a U are 30 mm apart, and join only through a bridge that climbs one slice at a time."""
    mask = np.zeros((20, 3, 32), bool)
    for index in range(16):
        mask[index, 1, [index, 31 - index]] = True
    mask[0, 1, :6] = True
    lesion = measure_lesion(mask, (1, 1, 3))
    assert (lesion["long_axis_mm"], lesion["short_axis_mm"], lesion["slice"]) == (6, 1, 1)


def test_measure_ignores_axis_order():
    mask = make_image(make_ellipsoid((40, 16, 22), 25, (2, 2, 4))[4:].astype(np.uint8), angle=0.2)
    scan = make_image(np.random.default_rng(0).normal(size=mask.GetSize()[::-1]), angle=0.2)
    (expected,) = nnunet_ext.measure(scan, mask, {"tumor": 1}).lesions
    for scan_order, mask_order in zip(ORIENTATIONS, reversed(ORIENTATIONS), strict=True):
        images = sitk.DICOMOrient(scan, scan_order), sitk.DICOMOrient(mask, mask_order)
        (actual,) = nnunet_ext.measure(*images, {"tumor": 1}).lesions
        assert actual == pytest.approx(expected | {"slice": 7 if "S" in scan_order else 11}), scan_order


@given(st.integers(0, 2**16), st.sampled_from([(1, 1, 1), (0.6, 0.9, 5)]))
def test_measure_matches_independent_libraries(seed, spacing):
    generator = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(generator.normal(size=(4, 20, 24)), (0.5, 1.5, 1.5))
    mask = create_image(noise > 0.8 * noise.std(), spacing)
    scan = create_image(generator.normal(50, 200, noise.shape).astype(np.int16), spacing)
    (volume,), lesions = nnunet_ext.measure(scan, mask, {"tumor": 1})

    statistics, components = sitk.LabelIntensityStatisticsImageFilter(), sitk.ConnectedComponent(mask, True)
    statistics.Execute(components, scan)
    expected = []
    for value in statistics.GetLabels():
        planes = (ndimage.label(plane, np.ones((3, 3)))[0] for plane in sitk.GetArrayFromImage(components) == value)
        outlines = [find_contours(np.pad(region.image, 1), 0.5) for plane in planes for region in regionprops(plane)]
        long_axis = max(pdist(np.concatenate(outline) * spacing[1::-1]).max() for outline in outlines)
        size, mean = statistics.GetPhysicalSize(value) / 1000, statistics.GetMean(value)
        expected.append((size, mean, long_axis, *statistics.GetCentroid(value)))
    keys = ("volume_ml", "mean_intensity", "long_axis_mm", "x_mm", "y_mm", "z_mm")
    actual = [[lesion[key] for key in keys] for lesion in lesions]
    actual, expected = (sorted(rows, key=lambda row: (round(row[0], 6), row[1])) for rows in (actual, expected))
    np.testing.assert_array_less(np.abs(np.subtract(actual, expected)) / [1e-6, 1e-3, 0.01, 0.06, 0.06, 0.06], 1)
    assert volume["mean_intensity"] == pytest.approx(
        np.average([row[1] for row in expected], weights=[row[0] for row in expected]), abs=1e-3
    )
    assert all(0 < lesion["short_axis_mm"] <= lesion["long_axis_mm"] for lesion in lesions)


def test_measure_long_axis_matches_feret_diameter_of_scikit_image():
    plane = make_ellipsoid((50, 30, 80), 20, (1, 1, 1))[10] | make_ellipsoid((64, 8, 80), 70, (1, 1, 1))[10]
    (region,) = regionprops(plane.astype(np.uint8))
    assert measure_lesion(plane, (1, 1))["long_axis_mm"] == pytest.approx(region.feret_diameter_max, abs=0.01)


@pytest.mark.parametrize("liver_values", [1, [1, 2]])
def test_measure_gives_organ_its_burden_and_no_lesion_rows(liver_values):
    (liver, tumor, cyst), lesions = nnunet_ext.measure(
        *map(make_image, make_liver()), {"liver": liver_values, "tumor": 2, "cyst": 3}
    )
    assert (liver["type"], liver["total_volume_ml"], liver["tumor_burden"]) == (
        "organ",
        3.6,
        pytest.approx(481 / 4800, 1e-5),
    )
    assert liver["volume_ml"] == (3.23925 if liver_values == 1 else 3.6)
    assert not {"lesions", "largest_diameter_mm"} & liver.keys()
    assert (tumor["lesions"], tumor["volume_ml"], tumor["largest_diameter_mm"]) == (2, 0.36075, 8.83)
    assert "tumor_burden" not in tumor
    assert cyst == {"label": "cyst", "type": "lesion", "voxels": 0, "volume_ml": 0, "lesions": 0}
    keys = ("label", "lesion", "voxels", "mean_intensity", "x_mm", "y_mm", "z_mm")
    assert [[row[key] for key in keys] for row in lesions] == [
        ["tumor", 1, 480, 40, -3.2, 25.6, 36],
        ["tumor", 2, 1, 20, 4, 33.5, 44],
    ]


def test_measure_organs_argument_overrides_rule():
    images = [*map(make_image, make_liver())]
    assert [row["type"] for row in nnunet_ext.measure(*images).volumes] == ["organ", "lesion"]
    assert [row["label"] for row in nnunet_ext.measure(*images, LABELS, organs=[]).lesions] == [
        "liver",
        "tumor",
        "tumor",
    ]
    assert nnunet_ext.measure(*images, LABELS, organs=["liver", "tumor"]).lesions == []
    assert nnunet_ext.measure(*map(make_image, make_liver(0)), LABELS).volumes[0]["tumor_burden"] == 0


def test_measure_accepts_images_and_files_of_other_programs(tmp_path):
    scan, mask = make_liver()
    files = [save_image(scan, tmp_path / "scan.nii.gz"), save_image(mask.astype(np.float32), tmp_path / "mask.nii")]
    series = save_dicom(make_ct_slices(scan), tmp_path / "series")
    write_seg(make_image(mask), only_series(series), LABELS, tmp_path / "seg.dcm")
    masks = [
        files[1],
        nibabel.as_closest_canonical(nibabel.load(files[1])),
        make_image(mask)[1:33, 2:23, 1:9],
        save_segmentation(tmp_path / "named.seg.nrrd", [mask == 2, mask > 0], ["Tumor", "liver"], (1, 2, 1)),
        save_segmentation(tmp_path / "unnamed.seg.nrrd", [mask == 1, mask == 2], ["Segment_1", "Segment_2"]),
        tmp_path / "seg.dcm",
    ]
    expected = nnunet_ext.measure(make_image(scan), make_image(mask), LABELS)
    for arguments in zip(itertools.cycle([str(files[0]), nibabel.load(files[0]), series]), masks):
        assert nnunet_ext.measure(*arguments, LABELS) == expected, arguments
    assert [row["label"] for row in nnunet_ext.measure(series, masks[3]).volumes] == ["Tumor", "liver"]


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (make_liver()[1], {}, "mask has the type ndarray"),
        (make_image(make_liver()[1] * 3), {}, "has the values 3, 6"),
        (make_image(make_liver()[1], angle=0.5), {}, "not aligned"),
        (make_image(make_liver()[1]), {"organs": ["spleen"]}, "spleen"),
        ("absent.nii.gz", {}, "is not a file"),
    ],
    ids=["array", "values", "grid", "organs", "path"],
)
def test_measure_rejects_invalid_arguments(mask, options, message):
    with pytest.raises(nnunet_ext.UserError, match=message):
        nnunet_ext.measure(make_image(make_liver()[0]), mask, LABELS, **options)


def test_measure_command_writes_rows_of_measure_without_torch(cohort):
    scans, masks, out = cohort
    program = "import sys; from nnunet_ext.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, "measure", "-i", scans, "-m", masks, "-o", out], check=True)
    volumes, lesions = nnunet_ext.measure(scans / "a_0000.nii.gz", masks / "a.nii.gz")
    for name, rows in (("volumes.csv", volumes), ("lesions.csv", lesions)):
        stored = [row for row in read_table(out / name) if row["case"] == "a"]
        assert all(
            row.items() > {key: str(value) for key, value in expected.items()}.items()
            for row, expected in zip(stored, rows, strict=True)
        )
    assert [row["tumor_burden"] for row in read_table(out / "volumes.csv")] == ["0.100208", "", "0.0", ""]
    assert sorted(path.name for path in out.glob("[op]*/*")) == ["a.html", "a.png", "b.html", "b.png"]


def test_measure_command_replaces_only_its_own_files(cohort, capsys):
    scans, masks, out = cohort
    assert run_measure(*cohort) == 0
    (masks / "b.nii.gz").unlink()
    assert (run_measure(*cohort), [path.stem for path in out.glob("[op]*/*")]) == (0, ["a", "a"])
    (out / "lesions.csv").write_text("annotated")
    assert (run_measure(*cohort), (out / "lesions.csv").read_text()) == (1, "annotated")
    (masks / "a.nii.gz").rename(masks / "c.nii.gz")
    assert run_measure(scans, masks, out.with_name("other")) == 1
    assert "no scan for the masks c" in capsys.readouterr().err
    assert run_measure(scans / "a_0000.nii.gz", masks / "c.nii.gz", out.with_name("other")) == 0


def test_measure_command_prefers_correction_and_survives_bad_mask(tmp_path, cohort):
    scans, masks, out = cohort
    mask = make_liver(1)[1]
    save_segmentation(masks / "a.nii.gz.seg.nrrd", [mask > 0, mask == 2], ["liver", "tumor"])
    save_segmentation(masks / "b.seg.nrrd", [mask > 0, mask == 2], ["liver", "spleen"])
    assert run_measure(scans, masks.rename(tmp_path / SECRET), out) == 1
    rows = read_table(out / "volumes.csv")
    assert [(row["status"], row["lesions"]) for row in rows] == [("measured", ""), ("measured", "1"), ("failed", "")]
    assert ("'spleen'" in rows[2]["error"], SECRET in rows[2]["error"]) == (True, False)


def test_measure_command_does_not_confuse_segments_with_values(cohort):
    _, masks, out = cohort
    mask = make_liver(1)[1]
    (masks / "dataset.json").unlink()
    save_segmentation(masks / "a.seg.nrrd", [mask == 2, mask > 0], ["tumor", "liver"])
    assert run_measure(*cohort) == 0
    rows = [
        (row["case"], row["label"], row["voxels"]) for row in read_table(out / "volumes.csv") if row["voxels"] != "0"
    ]
    assert rows == [("a", "tumor", "480"), ("a", "liver", "4320"), ("b", "label 1", "4800")]


def test_measure_command_reports_ignore_label(cohort):
    _, masks, out = cohort
    mask = make_liver()[1]
    mask[5:] = 3
    save_image(mask, masks / "a.nii.gz")
    (masks / "dataset.json").write_text(json.dumps({"labels": LABELS | {"ignore": 3}}))
    assert run_measure(*cohort) == 0
    liver, tumor = read_table(out / "volumes.csv")[:2]
    assert (liver["voxels"], tumor["voxels"]) == ("1920", "480")
    assert liver["note"].startswith("50.0% of the voxels have the ignore label")


def test_measure_command_gives_png_no_millimeters(tmp_path):
    scan, mask = make_liver()
    for name, array in (("scans", np.clip(scan, 0, 255)), ("masks", mask)):
        (tmp_path / name).mkdir()
        Image.fromarray(array[3].astype(np.uint8)).save(tmp_path / name / "a.png")
    assert run_measure(tmp_path / "scans", tmp_path / "masks", tmp_path / "out") == 0
    (lesion,) = read_table(tmp_path / "out" / "lesions.csv")
    assert (lesion["voxels"], lesion["mean_intensity"]) == ("160", "40.0")
    assert not any(value for key, value in lesion.items() if key.endswith(("_mm", "_ml", "_mm2")))
