"""The content of written SEGs, and their conformance to the standard."""

import copy
import shutil
import subprocess

import highdicom as hd
import numpy as np
import pydicom
import pytest

from nnunet_ext.imaging.dicom import only_series, read_series
from nnunet_ext.imaging.dicom.coded_concepts import find_segment_codes
from nnunet_ext.imaging.dicom.discovery import find_series
from nnunet_ext.imaging.dicom_seg import NoSegError, write_seg
from nnunet_ext.imaging.palette import get_label_color
from tests.imaging.builders import make_enhanced_ct, make_sphere_slices, save_dicom

DEPTHS = np.arange(4, 32, 2.0)


def with_measures_on_each_frame(slices):
    dataset = make_enhanced_ct(slices)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    for keyword in ("PixelMeasuresSequence", "PlaneOrientationSequence"):
        for groups in dataset.PerFrameFunctionalGroupsSequence:
            groups[keyword] = copy.deepcopy(shared[keyword])
        del shared[keyword]
    return [dataset]


def with_other_last_digits(slices):
    slices[3].ImageOrientationPatient = [1, 0.000001, 0, 0, 1, 0]
    return slices


def split_into_two_files(slices):
    return [make_enhanced_ct(slices[:5]), make_enhanced_ct(slices[5:])]


SERIES = {
    "tilted": lambda: make_sphere_slices(DEPTHS, 18),
    "uneven": lambda: make_sphere_slices([4, 8, 12, 14, 16, 18, 20, 24, 28]),
    "rounded orientations": lambda: with_other_last_digits(make_sphere_slices(DEPTHS)),
    "measures on each frame": lambda: with_measures_on_each_frame(make_sphere_slices(DEPTHS)[::-1]),
    "several multi-frame files": lambda: split_into_two_files(make_sphere_slices(DEPTHS)),
    "second phase of a multi-frame file": lambda: [make_enhanced_ct(make_sphere_slices(DEPTHS) * 2)],
}


def write_sphere_seg(directory, datasets, labels):
    series = find_series(save_dicom(datasets, directory / "ct"))[-1]
    write_seg(read_series(series) > 50, series, labels, directory / "seg.dcm", "my model")
    return directory / "seg.dcm"


@pytest.mark.parametrize("variant", SERIES)
def test_write_seg_aligns_each_frame_with_its_source_slice(tmp_path, variant):
    files = {dataset.SOPInstanceUID: dataset for dataset in SERIES[variant]()}
    seg = pydicom.dcmread(write_sphere_seg(tmp_path, list(files.values()), {"sphere": 1}))
    referenced_uids = [
        item.ReferencedSOPInstanceUID for item in seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    ]
    assert sorted(referenced_uids) == sorted(files)
    for frame, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        position = source = files[reference.ReferencedSOPInstanceUID]
        pixels = source.pixel_array
        if pixels.ndim == 3:
            index = reference.ReferencedFrameNumber - 1
            pixels, position = pixels[index], source.PerFrameFunctionalGroupsSequence[index].PlanePositionSequence[0]
            assert (index >= len(DEPTHS)) == ("second" in variant)
        assert reference.ReferencedSOPClassUID == source.SOPClassUID
        assert groups.PlanePositionSequence[0].ImagePositionPatient == position.ImagePositionPatient
        np.testing.assert_array_equal(frame, pixels > 50 + 1024)
    voxel_count = sum((dataset.pixel_array > 50 + 1024).sum() for dataset in files.values())
    assert seg.pixel_array.sum() * (2 if "second" in variant else 1) == voxel_count


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dicom3tools")
@pytest.mark.parametrize("variant", SERIES)
def test_write_seg_passes_dciodvfy(tmp_path, variant):
    labels = {"kidney_left": 1, "right kidney tumour": 2, "Tumör 肝" * 9: 3}
    report = subprocess.run(
        ["dciodvfy", write_sphere_seg(tmp_path, SERIES[variant](), labels)], capture_output=True
    ).stderr
    assert b"Segmentation" in report
    assert [line for line in report.decode(errors="replace").splitlines() if line.startswith("Error")] == []


def test_write_seg_sets_codes_colors_and_algorithm_name(tmp_path):
    path = write_sphere_seg(tmp_path, make_sphere_slices(DEPTHS), {"liver": [1, 2], "tumor": 2})
    for value, segment in enumerate(pydicom.dcmread(path).SegmentSequence, 1):
        assert segment.SegmentedPropertyTypeCodeSequence[0].CodeValue == ("10200004", "108369006")[value - 1]
        color = hd.color.CIELabColor.from_dicom_value(list(segment.RecommendedDisplayCIELabValue))
        np.testing.assert_allclose(color.to_rgb(), get_label_color(value), atol=1)
        assert segment.SegmentAlgorithmName == "my model"


@pytest.mark.parametrize(
    ("name", "meanings"),
    [
        ("Spleen", ["Spleen"]),
        ("adrenal_gland_left", ["Adrenal gland", "Left"]),
        ("left ventricle", ["Left ventricle"]),
        ("vertebrae_L3", ["L3 vertebra"]),
        ("urinary_bladder", ["Bladder"]),
        ("gall bladder", ["Gallbladder"]),
        ("hepatic tumor", ["Neoplasm", "Liver"]),
        ("whole tumour", ["Neoplasm"]),
        ("right lung nodule", ["Nodule", "Lung", "Right"]),
        ("kidney and tumour", ["Tissue"]),
        ("no tumour", ["Tissue"]),
        ("?", ["Tissue"]),
    ],
)
def test_find_segment_codes_maps_names(name, meanings):
    assert [code.meaning for code in find_segment_codes(name)[1:] if code] == meanings


def test_write_seg_reports_missing_uid(tmp_path):
    series = only_series(save_dicom(make_sphere_slices(DEPTHS, StudyInstanceUID=""), tmp_path))
    with pytest.raises(NoSegError, match=r"lacks StudyInstanceUID\.$"):
        write_seg(read_series(series) > 50, series, {"sphere": 1}, tmp_path / "seg.dcm")
