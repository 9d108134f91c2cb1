"""``convert folder``: scans as hospitals export them, with masks that must keep their world coordinates."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from pydicom import uid

from nnunet_ext.formats.digests import compute_image_file_digest, get_voxel_digest
from nnunet_ext.imaging.dicom import only_series
from nnunet_ext.imaging.dicom_seg import write_seg
from nnunet_ext.imaging.geometry import Grid
from tests.dataset_conversion.cohorts import CONTOURS, MASK, read_masks
from tests.dataset_conversion.downloads import read_case, read_cases_json, read_dataset_json, to_array
from tests.imaging.builders import (
    SPHERE_CENTER,
    SPHERE_RADIUS,
    assert_images_equal,
    make_ct_slices,
    make_dicom_item,
    make_hounsfield_array,
    make_image,
    make_rtstruct,
    make_sphere_slices,
    sample_sphere,
    save_dicom,
    save_image,
)

LABELS = ("--labels", "liver", "tumor=2,GTV*")
IRREGULAR = {
    "tilt": (range(0, 28, 2), 18),
    "uneven": ([0, 4, 8, 12, 14, 16, 18, 20, 24, 28], 0),
    "missing": ([*range(0, 14, 2), *range(16, 32, 2)], 0),
    "tilt and uneven": ([0, 3, 6, 9, 11, 13, 15, 17, 20, 23, 26], -15),
}
TO_RAS = np.diag([-1, -1, 1, 1])


def get_slice_axes(dataset):
    return np.reshape(dataset.ImageOrientationPatient, (2, 3)).astype(float)


def make_sphere_rtstruct(slices):
    """Return an RTSTRUCT with the circles in which the slices intersect the sphere."""
    structures, (column_step, row_step) = make_rtstruct(slices, {"sphere": []}), get_slice_axes(slices[0])
    normal, angles = np.cross(column_step, row_step), np.linspace(0, 2 * np.pi, 40, endpoint=False)[:, None]
    for dataset in slices:
        if abs(height := (np.array(dataset.ImagePositionPatient) - SPHERE_CENTER) @ normal) < SPHERE_RADIUS:
            radius = np.sqrt(SPHERE_RADIUS**2 - height**2)
            points = (
                SPHERE_CENTER + height * normal + radius * (np.cos(angles) * column_step + np.sin(angles) * row_step)
            )
            contour = make_dicom_item(
                ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist()
            )
            structures.ROIContourSequence[0].ContourSequence.append(contour)
    return structures


def make_sphere_mask(grid):
    indices = np.stack(np.indices(grid.size[::-1])[::-1], axis=-1)
    return grid.create_image(
        (sample_sphere(indices @ grid.affine[:3, :3].T + grid.affine[:3, 3]) > 50).astype(np.uint8)
    )


def assert_masks_match_sphere(dataset, count, slices=()):
    """Compare with the sphere, and with the scan on the acquired ``slices``. Other planes are interpolated."""
    assert len(read_masks(dataset)) == count
    for name, mask in read_masks(dataset).items():
        inside, bright = to_array(mask) > 0, to_array(read_case(dataset, name.removesuffix(".nii.gz"), 0)) > 50
        shapes = sitk.LabelShapeStatisticsImageFilter()
        shapes.Execute(mask)
        assert shapes.GetCentroid(1) == pytest.approx(SPHERE_CENTER, abs=1.2)  # slices are up to 4 mm apart
        assert shapes.GetPhysicalSize(1) == pytest.approx(4 / 3 * np.pi * SPHERE_RADIUS**3, rel=0.06)
        if slices:
            depths = Grid.from_image(mask).to_indices(np.array([item.ImagePositionPatient for item in slices]))[:, 2]
            planes = depths[np.abs(depths - depths.round()) < 0.1].round().astype(int)
            inside, bright = inside[planes], bright[planes]
        assert (inside & bright).sum() > 0.9 * (inside | bright).sum()


@pytest.mark.parametrize("variant", IRREGULAR)
def test_convert_directory_aligns_every_mask_format_with_irregular_series(source, convert, variant):
    depths, tilt = IRREGULAR[variant]
    depths = np.array(depths) + np.tan(np.radians(tilt)) * SPHERE_CENTER[1] + 2
    series = [make_sphere_slices(depths, tilt, PatientID=str(number)) for number in range(4)]
    for number, slices in enumerate(series):
        save_dicom(slices, source / f"p{number}" / "dicom")
    save_dicom([make_sphere_rtstruct(series[0])], source / "p0")
    second = only_series(source / "p1")
    write_seg(make_sphere_mask(second.create_stack().grid), second, {"sphere": 1}, source / "p1" / "seg.dcm")

    # As saved by a viewer that treats the slices as evenly spaced and untilted.
    (column_step, row_step), origin = get_slice_axes(series[2][0]), series[2][0].ImagePositionPatient
    naive = Grid.from_steps((48, 40, len(depths)), [column_step, row_step, np.cross(column_step, row_step) * 2], origin)
    slice_masks = np.stack([dataset.pixel_array > 1024 + 50 for dataset in series[2]]).astype(np.uint8)
    save_image(sitk.DICOMOrient(naive.create_image(slice_masks), "RAS"), source / "p2" / "mask.nii")
    # As drawn on a copy that another program had resampled.
    save_image(make_sphere_mask(Grid.from_steps((50, 44, 46), np.eye(3), (-1, -2, -4))), source / "p3" / "mask.nii")
    assert_masks_match_sphere(convert("--labels", "sphere"), 4, series[0])


def test_convert_directory_rejects_crop_of_irregular_series(source, convert):
    save_dicom([*(slices := make_ct_slices(make_hounsfield_array((7, 7, 9))))[:2], *slices[3:]], source / "p1")
    save_image(MASK[:4], source / "p1_mask.nii")
    assert "its position is ambiguous" in convert(*LABELS, fails=True)


def test_convert_directory_resamples_sheared_files(source, convert):
    grid = Grid.from_steps((44, 40, 20), [(1, 0, 0), (0, np.cos(0.3), -np.sin(0.3)), (0, 0, 2)], (0, 0, 4))
    mask = to_array(make_sphere_mask(grid))
    crop = grid.affine.copy()
    crop[:, 3] = grid.affine @ (5, 4, 3, 1)
    for case, (array, affine) in enumerate([(mask, grid.affine), (mask[3:, 4:, 5:], crop)]):
        nibabel.save(nibabel.Nifti1Image(mask.T * np.int16(300) - 100, TO_RAS @ grid.affine), source / f"p{case}.nii")
        nibabel.save(nibabel.Nifti1Image(array.T, TO_RAS @ affine), source / f"p{case}_seg.nii")
    assert_masks_match_sphere(convert("--labels", "sphere"), 2)


def save_two_phases(directory):
    early = make_ct_slices(AcquisitionNumber=1)
    late = make_ct_slices(make_hounsfield_array(seed=1), like=early[0], AcquisitionNumber=2)
    save_dicom([*early, *late], directory)
    return late


def test_convert_directory_selects_phase_by_series_option(source, convert):
    late = save_two_phases(source / "p1")
    other = make_ct_slices(SeriesNumber=7)
    save_dicom([make_rtstruct(late, CONTOURS), *other, make_rtstruct(other, CONTOURS)], source / "p1" / "more")
    assert "matches several scans" in convert(*LABELS, fails=True)
    assert "No DICOM series matches 9" in convert(*LABELS, "--series", 9, fails=True)
    assert "Skipped with their masks" in convert(*LABELS, "--series", "2.2", "--dry-run")
    dataset = convert(*LABELS, "--series", "2.2")
    ((name, mask),) = read_masks(dataset).items()
    assert_images_equal(mask, make_image(MASK))
    assert_images_equal(read_case(dataset, name.removesuffix(".nii.gz"), 0), make_image(make_hounsfield_array(seed=1)))


def test_convert_directory_matches_phase_by_referenced_slices(source, convert):
    late = save_two_phases(source)
    structures = make_rtstruct(late, CONTOURS)
    contour = structures.ROIContourSequence[0].ContourSequence[0]
    contour.ContourImageSequence = [make_dicom_item(ReferencedSOPInstanceUID=late[2].SOPInstanceUID)]
    save_dicom([structures], source, "RS")
    dataset = convert(*LABELS, "--skip-unpaired")
    (name,) = read_masks(dataset)
    assert_images_equal(read_case(dataset, name.removesuffix(".nii.gz"), 0), make_image(make_hounsfield_array(seed=1)))


def test_convert_directory_pairs_by_directory_without_uids(source, convert):
    for depth in (4, 5):
        blank = dict.fromkeys(("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "PatientID"), "")
        slices = make_ct_slices(make_hounsfield_array()[:depth], **blank)
        structures = make_rtstruct(slices, CONTOURS if depth == 5 else {"Liver": CONTOURS["Liver"]})
        summary = make_ct_slices(
            make_hounsfield_array()[:1], ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"], **blank
        )
        summary[0].SOPClassUID = uid.SecondaryCaptureImageStorage
        for dataset in slices:
            dataset.PatientName = ""
        for directory, datasets in {"CT": slices, "RS": [structures], "summary": summary}.items():
            save_dicom(datasets, source / f"p{depth}" / directory)
    dataset = convert(*LABELS)
    assert sorted((mask.GetDepth(), to_array(mask).max()) for mask in read_masks(dataset).values()) == [(4, 1), (5, 2)]
    assert len(set(read_cases_json(dataset)["patients"].values())) == 2


def test_convert_directory_accepts_pet_in_channel_named_ct(source, convert):
    uptake = np.random.default_rng(0).exponential(1, MASK.shape).astype(np.float32)
    for case in (1, 2):
        for name, array in {
            "0000": make_hounsfield_array(),
            "0001": uptake if case == 1 else make_hounsfield_array(),
            "seg": MASK,
        }.items():
            save_image(array, source / f"p{case}_{name}.nii")
    assert "p2_0001.nii is in Hounsfield units" in convert(*LABELS, "--channels", "CT", "CT", fails=True)
    save_image(uptake, source / "p2_0001.nii")
    assert_images_equal(read_case(convert(*LABELS, "--channels", "CT", "CT"), "p2", 1), make_image(uptake))


def test_convert_directory_groups_real_nodule_crops(source, convert, real_data):
    for directory in ("images", "masks"):
        (source / directory).mkdir()
        for file in (real_data / "lidc" / "nodules" / directory).glob("LIDC-IDRI-00*"):
            (source / directory / file.name).symlink_to(file)
    dataset = convert("--labels", "nodule")
    patients = read_cases_json(dataset)["patients"]
    assert read_dataset_json(dataset)["channel_names"] == {"0": "CT"}
    assert len(set(patients.values())) == len({case[:14] for case in patients}) < len(patients)


@pytest.mark.parametrize("name", ["p1.nii.gz", "p1_0000.nrrd"])
def test_convert_directory_splits_4d_file_into_channels(source, convert, name):
    channels = [make_image(make_hounsfield_array(seed=seed)) for seed in range(2)]
    save_image(sitk.JoinSeries(channels), source / name)
    save_image(MASK, source / "p1_seg.nii")
    assert "has 2 channels or time points (a 4D or vector image), expected 1" in convert(*LABELS, fails=True)
    assert "one scan for each channel" in convert(*LABELS, "--channels", "a", "b", "c", "--dry-run", fails=True)
    dataset = convert(*LABELS, "--channels", "CT ", "late")
    assert read_dataset_json(dataset)["channel_names"] == {"0": "CT", "1": "late"}
    for index, expected in enumerate(channels):
        assert_images_equal(read_case(dataset, "p1", index), expected)


@pytest.mark.upstream
def test_convert_directory_preserves_tiff_spacing(source, convert):
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json

    for case in ("p1", "p2"):
        tifffile.imwrite(source / f"{case}_0000.tif", make_hounsfield_array())
        tifffile.imwrite(source / f"{case}_mask.TIFF", MASK[:, :6] if case == "p2" else MASK)
    tifffile.imwrite(source / "preview.tif", MASK[0])
    (source / "p1.json").write_text('{"spacing": [2, 0.75, 0.5]}')
    assert "p2_mask.TIFF is not aligned" in convert(*LABELS, fails=True)
    tifffile.imwrite(source / "p2_mask.TIFF", MASK)
    dataset = convert(*LABELS)
    reader = determine_reader_writer_from_dataset_json(read_dataset_json(dataset))()
    for (array, properties), expected in (
        (reader.read_images([str(dataset / "imagesTr" / "p1_0000.tif")]), make_hounsfield_array()),
        (reader.read_seg(str(dataset / "labelsTr" / "p1.tif")), MASK),
    ):
        np.testing.assert_array_equal(array[0], expected)
        assert properties["spacing"] == [2, 0.75, 0.5]
    assert sorted(path.name for path in dataset.glob("*/p2*")) == ["p2.tif", "p2_0000.tif"]


def test_convert_directory_ignores_appledouble_files(source, convert):
    save_dicom([*(slices := make_ct_slices()), make_rtstruct(slices, CONTOURS)], source / "p1")
    save_image(make_hounsfield_array(), source / "p2.nii.gz")
    save_image(MASK, source / "p2_seg.nii.gz")
    for path in [*source.rglob("*"), source / "all.zip", source / "groups.csv"]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert len(read_masks(convert(*LABELS))) == 2


def test_convert_directory_preserves_voxel_digest_across_formats_and_orientations(source, convert):
    scan = make_image(make_hounsfield_array(), 0.3)
    original = save_image(sitk.Cast(sitk.DICOMOrient(scan, "SAR"), sitk.sitkFloat32), source / "p1.nrrd")
    save_dicom(make_ct_slices(angle=0.3), source / "p2")
    for case in ("p1", "p2"):
        save_image(make_image(MASK, 0.3), source / f"{case}_seg.nii")
    paths = [original, *(convert(*LABELS) / "imagesTr").iterdir()]
    digests = [get_voxel_digest(compute_image_file_digest(path)) for path in paths]
    assert digests == [digests[0]] * 3
