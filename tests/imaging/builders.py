"""Small scans and DICOM files for tests, built without the package's code."""

import itertools

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid

ORIENTATIONS = [
    "".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)
]
SECRET = "Quixote"  # is in every field that identifies the patient
_SERIES_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
SPACING, ORIGIN = (0.5, 0.75, 2.0), (-10.0, 20.0, 30.0)


def make_hounsfield_array(shape=(5, 7, 9), seed=0):
    return np.random.default_rng(seed).integers(-1000, 400, shape).astype(np.int16)


def make_image(array, angle=0.0):
    image = sitk.GetImageFromArray(array, isVector=False)
    if array.ndim < 4:
        image.SetSpacing(SPACING[: array.ndim])
        image.SetOrigin(ORIGIN[: array.ndim])
    if angle:
        image.SetDirection(sitk.VersorTransform((1, 2, 3), angle).GetMatrix())
    return image


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(make_image(image) if isinstance(image, np.ndarray) else image, str(path))
    return path


def assert_images_equal(actual, expected):
    np.testing.assert_array_equal(sitk.GetArrayViewFromImage(actual), sitk.GetArrayViewFromImage(expected))
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(actual, part)(), getattr(expected, part)(), atol=1e-4)


def make_dicom_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def make_dicom_instance(sop_class, **attributes):
    dataset = make_dicom_item(
        SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), PatientName=f"{SECRET}^Don", **attributes
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def make_ct_slices(array=None, angle=0.0, like=None, **attributes):
    """Return ``make_image(array, angle)`` as CT slices with an intercept, in the series of the slice ``like``."""
    if like is not None:
        attributes = {key: like[key].value for key in _SERIES_UIDS} | attributes
    array = make_hounsfield_array() if array is None else array
    image = make_image(array, angle)
    common = {
        "Modality": "CT",
        "PatientID": f"{SECRET}-1",
        "SeriesDescription": SECRET,
        "SeriesNumber": 2,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "ImageOrientationPatient": np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel().round(6).tolist(),
        "PixelSpacing": [SPACING[1], SPACING[0]],
        "SliceThickness": 3,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        **attributes,
    }
    slices = []
    for index, plane in enumerate(array):
        position = np.round(image.TransformIndexToPhysicalPoint((0, 0, index)), 4).tolist()
        dataset = make_dicom_instance(uid.CTImageStorage, ImagePositionPatient=position, InstanceNumber=1, **common)
        dataset.set_pixel_data((plane + 1024).astype(np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
        slices.append(dataset)
    return slices


def translate_slices(slices, offsets):
    for dataset, offset in zip(slices, offsets, strict=True):
        dataset.ImagePositionPatient = np.add(dataset.ImagePositionPatient, offset).round(4).tolist()
    return slices


SPHERE_CENTER, SPHERE_RADIUS = np.array([20.0, 19.0, 17.0]), 9.0


def sample_sphere(points):
    """Sample a phantom at world points (..., 3): a sphere of 200 HU with a soft edge, in tissue of -100 HU."""
    return 50 + 150 * np.clip((SPHERE_RADIUS - np.linalg.norm(points - SPHERE_CENTER, axis=-1)) / 3, -1, 1)


def make_sphere_slices(depths, tilt=0.0, **attributes):
    """Return CT slices of the sphere with 1 mm pixels, at the table positions ``depths`` and gantry ``tilt``."""
    column_step, row_step = np.array([[1, 0, 0], [0, np.cos(np.radians(tilt)), -np.sin(np.radians(tilt))]])
    rows, columns = np.mgrid[:40, :48][..., None]
    origins = np.outer(depths, [0, 0, 1])
    array = np.rint([sample_sphere(origin + columns * column_step + rows * row_step) for origin in origins])
    geometry = {"ImageOrientationPatient": np.round([*column_step, *row_step], 6).tolist(), "PixelSpacing": [1, 1]}
    slices = make_ct_slices(array, **geometry | attributes)
    for number, (dataset, origin) in enumerate(zip(slices, origins, strict=True), 1):
        dataset.ImagePositionPatient, dataset.InstanceNumber = origin.round(4).tolist(), number
    return slices


def assert_matches_sphere(inside, affine):
    """Check the sphere's center and volume. ``inside`` is (z, y, x), and ``affine`` maps (x, y, z) to LPS."""
    points = np.argwhere(inside)[:, ::-1] @ affine[:3, :3].T + affine[:3, 3]
    np.testing.assert_allclose(points.mean(axis=0), SPHERE_CENTER, atol=0.4)
    np.testing.assert_allclose(len(points) * abs(np.linalg.det(affine)), 4 / 3 * np.pi * SPHERE_RADIUS**3, rtol=0.05)
    assert np.linalg.norm(points - SPHERE_CENTER, axis=1).max() < SPHERE_RADIUS + 1.5


def make_enhanced_ct(slices):
    """Return ``slices`` as one multi-frame dataset, in their order."""
    first = slices[0]
    keywords = ("Modality", "PatientID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    dataset = make_dicom_instance(uid.EnhancedCTImageStorage, **{keyword: first.get(keyword) for keyword in keywords})
    dataset.set_pixel_data(np.stack([dicom_slice.pixel_array for dicom_slice in slices]), "MONOCHROME2", 16)
    dataset.SharedFunctionalGroupsSequence = [
        make_dicom_item(
            PlaneOrientationSequence=[make_dicom_item(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[make_dicom_item(PixelSpacing=first.PixelSpacing, SliceThickness=2)],
            PixelValueTransformationSequence=[make_dicom_item(RescaleSlope=1, RescaleIntercept=-1024)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        make_dicom_item(PlanePositionSequence=[make_dicom_item(ImagePositionPatient=dicom_slice.ImagePositionPatient)])
        for dicom_slice in slices
    ]
    return dataset


def save_dicom(datasets, directory, prefix="IM"):
    """Save ``datasets`` under shuffled file names."""
    directory.mkdir(parents=True, exist_ok=True)
    for number, dataset in zip(np.random.default_rng(1).permutation(len(datasets)), datasets, strict=True):
        dataset.save_as(directory / f"{prefix}{number}", enforce_file_format=True)
    return directory


def make_box_contour(x0, x1, y0, y1, z):
    """Return a contour, in voxel indices, around ``array[z, y0:y1, x0:x1]``."""
    return [(x - 0.5, y - 0.5, z) for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]


def make_rtstruct(slices, structures, angle=0.0, refer_to_series=True):
    """Return an RTSTRUCT. ``structures`` maps names to contours in voxel indices."""
    to_world = make_image(make_hounsfield_array(), angle).TransformContinuousIndexToPhysicalPoint
    frame = make_dicom_item(FrameOfReferenceUID=slices[0].FrameOfReferenceUID)
    if refer_to_series:
        series = make_dicom_item(SeriesInstanceUID=slices[0].SeriesInstanceUID)
        frame.RTReferencedStudySequence = [make_dicom_item(RTReferencedSeriesSequence=[series])]

    def make_contour(points_xyz):
        points = np.round([to_world([float(value) for value in point]) for point in points_xyz], 3)
        return make_dicom_item(ContourGeometricType="CLOSED_PLANAR", ContourData=points.ravel().tolist())

    return make_dicom_instance(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=[make_dicom_item(ROINumber=10 + n, ROIName=name) for n, name in enumerate(structures)],
        ROIContourSequence=[
            make_dicom_item(
                ReferencedROINumber=10 + n, ContourSequence=[make_contour(points_xyz) for points_xyz in contours]
            )
            for n, contours in reversed(list(enumerate(structures.values())))
        ],
    )


def iter_corrupt_copies(data, count, within):
    """Yield seeded copies of a file, each with a few of its first ``within`` bytes changed."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        copy = np.frombuffer(data, np.uint8).copy()
        offsets = rng.integers(0, min(within, len(copy)), rng.integers(1, 5))
        copy[offsets] = rng.choice([0, 1, 48, 57, 127, 128, 255, rng.integers(256)], len(offsets))
        yield copy.tobytes()
