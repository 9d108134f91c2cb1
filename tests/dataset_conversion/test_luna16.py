import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Polygon

from nnunet_ext.dataset_conversion.luna16 import SAME_PATIENT
from nnunet_ext.dataset_conversion.luna16.lidc_xml import MAX_POINTS, MAX_XML_BYTES
from nnunet_ext.imaging.reading import read_image
from tests.dataset_conversion.downloads import (
    convert_dataset,
    get_conversion_error,
    make_chest,
    make_volume,
    read_case,
    read_cases_json,
    read_dataset_json,
    read_validation_folds,
    run_convert,
    save_volume,
    to_array,
    to_lps_array,
    zip_directory,
)
from tests.imaging.builders import iter_corrupt_copies

SERIES = "1.2.3"
CENTER = (-8.0, 16.0, 106.0)  # of voxel (12, 6, 3)
HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "LUNA16"


def write_scan(source, series=SERIES, directory="subset0", orientation="LPS", center=CENTER, diameter=5.0, scan=None):
    if scan is None:
        scan = make_volume(np.random.default_rng(0).integers(-1000, 100, (8, 16, 20)).astype(np.int16), (1, 1, 2))
    header = save_volume(sitk.DICOMOrient(scan, orientation), source / directory / f"{series}.mhd")
    table = source / "annotations.csv"
    rows = table.read_text() if table.exists() else HEADER
    table.write_text(rows + ",".join(map(str, [series, *center, diameter])) + "\n")
    return header


def make_square_roi(x, y, radius, z=106.0, inclusion="TRUE"):
    """Return the XML of the ring of pixels at ``radius`` from (x, y)."""
    steps = range(-radius, radius)
    ring = [(s, -radius) for s in steps] + [(radius, s) for s in steps]
    ring = [*ring, *((-dx, -dy) for dx, dy in ring)] or [(0, 0)]
    edges = "".join(f"<edgeMap><xCoord>{x + dx}</xCoord><yCoord>{y + dy}</yCoord></edgeMap>" for dx, dy in ring)
    return f"<roi><imageZposition>{z}</imageZposition><inclusion>{inclusion}</inclusion>{edges}</roi>"


def make_lidc_xml(*readers, root="LidcReadMessage"):
    """Return an annotation file. Each reader is a list of nodules."""
    nodules = ["".join(f"<unblindedReadNodule>{rois}</unblindedReadNodule>" for rois in reader) for reader in readers]
    sessions = "".join(f"<readingSession>{reader}</readingSession>" for reader in nodules)
    header = f"<ResponseHeader><SeriesInstanceUid>{SERIES}</SeriesInstanceUid></ResponseHeader>"
    return f'<{root} xmlns="http://www.nih.gov">{header}{sessions}</{root}>'


def write_xml_directory(source, **files):
    (source / "xml").mkdir()
    for name, text in files.items():
        (source / "xml" / f"{name}.xml").write_text(text)
    return source / "xml"


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "LAI", "SLP"])
def test_convert_luna16_places_spheres_at_world_coordinates(source, nnunet_directories, orientation):
    write_scan(source, orientation=orientation, center=(-8.2, 16.4, 106.5), diameter=7)
    z, y, x = np.mgrid[:8, :16, :20]
    expected = (x - 20 + 8.2) ** 2 + (y + 10 - 16.4) ** 2 + (2 * z + 100 - 106.5) ** 2 <= 3.5**2
    np.testing.assert_array_equal(
        to_lps_array(read_case(convert_dataset(nnunet_directories, "luna16", source), SERIES)), expected
    )


def test_convert_luna16_keeps_nodule_between_slices_and_reports_one_outside(source, nnunet_directories, capsys):
    write_scan(source, center=(-8, 16, 106.9), diameter=1)
    write_scan(source, center=(-8, 16, 300))
    dataset = convert_dataset(nnunet_directories, "luna16", source)
    assert np.argwhere(to_array(read_case(dataset, SERIES))).tolist() == [[3, 6, 12]]
    assert "above or below the scan" in capsys.readouterr().err


def test_convert_luna16_uses_subsets_as_folds_and_groups_repeated_patient(source, nnunet_directories):
    for subset in range(10):
        write_scan(source, f"1.{subset}", f"subset{subset}/subset{subset}" if subset % 2 else f"subset{subset}")
    for series, subset in zip(SAME_PATIENT, (6, 2), strict=True):
        write_scan(source, series, f"subset{subset}")
    save_volume(make_volume(np.zeros((2, 2, 2), np.int16)), source / "seg-lungs-LUNA16" / "1.0.mhd")
    for directory in ("subset2", "subset3", "seg-lungs-LUNA16"):
        zip_directory(source / directory)
    dataset = convert_dataset(nnunet_directories, "luna16", source)
    assert read_validation_folds(dataset) == [[f"1.{n}", *(SAME_PATIENT if n == 2 else ())] for n in range(10)]
    assert len(set(read_cases_json(dataset)["patients"].values())) == 11


def test_convert_luna16_reports_partial_download_and_filters_tables(source, nnunet_directories, capsys):
    for series, subset in (("1.1", 1), ("1.4", 4), ("1.9", 9)):
        write_scan(source, series, f"subset{subset}")
    shutil.rmtree(source / "subset9")
    (source / "annotations_excluded.csv").write_text(HEADER + "1.1,1,2,3,-1\n1.9,1,2,3,-1\n")
    dataset = convert_dataset(nnunet_directories, "luna16", source)
    message = capsys.readouterr().err
    assert "Missing subsets: 0, 2-3, 5-9" in message
    assert "Folds 0-1 are subsets 1, 4" in message
    assert "2 of 888 scans, with 2 of 1186 nodules" in message
    assert (dataset / "annotations.csv").read_text() == HEADER + "1.1,-8.0,16.0,106.0,5.0\n1.4,-8.0,16.0,106.0,5.0\n"
    assert (dataset / "annotations_excluded.csv").read_text() == HEADER + "1.1,1.0,2.0,3.0,-1.0\n"


def test_convert_luna16_assigns_five_folds_for_single_subset(source, nnunet_directories):
    for number in range(6):
        write_scan(source, f"1.{number}")
    assert len(read_validation_folds(convert_dataset(nnunet_directories, "luna16", source))) == 5


def test_convert_luna16_adds_lung_channel(source, nnunet_directories):
    scan, lungs = make_chest()
    write_scan(source, scan=scan, center=scan.TransformIndexToPhysicalPoint((30, 40, 20)))
    dataset = convert_dataset(nnunet_directories, "luna16", source, "--lungs")
    assert read_dataset_json(dataset)["channel_names"] == {"0": "CT", "1": "nonorm"}
    assert read_dataset_json(dataset)["nnunet_ext"]["lung_mask_channel"] == 1
    mask = to_array(read_case(dataset, SERIES, 1))
    assert np.unique(mask).tolist() == [0, 1]
    assert mask[lungs].all()


@pytest.mark.parametrize(
    ("corrupt_scan", "expected_error"),
    [
        (lambda header: header.with_suffix(".raw").unlink(), "lacks its .raw"),
        (lambda header: header.unlink(), "lacks its .mhd"),
        (lambda header: header.with_suffix(".raw").write_bytes(b"short"), "truncated"),
        (lambda header: (header.parents[1] / "annotations.csv").unlink(), "--annotations"),
        (lambda header: (header.parents[1] / "annotations.csv").write_text(HEADER), "no nodule in any"),
        (lambda header: write_scan(header.parents[1], center=(8, -16, 106)), "outside the field of view"),
    ],
)
def test_convert_luna16_rejects_invalid_downloads(source, nnunet_directories, capsys, corrupt_scan, expected_error):
    corrupt_scan(write_scan(source))
    assert expected_error in get_conversion_error(nnunet_directories, capsys, "luna16", source)


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "LAI"])
def test_convert_luna16_computes_majority_consensus(source, nnunet_directories, orientation):
    write_scan(source, orientation=orientation)
    hole, unlisted = make_square_roi(10, 4, 1, inclusion="FALSE"), make_square_roi(3, 12, 2)
    readers = (
        [make_square_roi(12, 6, 4), unlisted],
        [make_square_roi(12, 6, 3) + hole, unlisted],
        [make_square_roi(12, 6, 0)],
        [],
    )
    wrong = make_lidc_xml(*[[make_square_roi(12, 6, 2)]] * 4)
    files = {"161": wrong, "161-resubmitted-correction": make_lidc_xml(*readers)}
    files["0-correction"] = wrong.replace("LidcRead", "IdriRead")
    dataset = convert_dataset(nnunet_directories, "luna16", source, "--lidc-xml", write_xml_directory(source, **files))
    expected = np.zeros((8, 16, 20))
    expected[3, 4:9, 10:15] = 1
    expected[3, 3:6, 9:12] = 0
    np.testing.assert_array_equal(to_lps_array(read_case(dataset, SERIES)), expected)


def test_convert_luna16_aligns_contours_with_flipped_scan(source, nnunet_directories):
    write_scan(source, orientation="RAS")
    directory = write_xml_directory(source, a=make_lidc_xml([make_square_roi(7, 9, 1)]))
    dataset = convert_dataset(nnunet_directories, "luna16", source, "--lidc-xml", directory)
    assert np.argwhere(to_lps_array(read_case(dataset, SERIES))).tolist() == [[3, 6, 12]]


def test_convert_luna16_uses_sphere_without_consensus(source, nnunet_directories, capsys):
    write_scan(source)
    directory = write_xml_directory(source, a=make_lidc_xml([make_square_roi(12, 6, 2)], [], [], []))
    assert (
        to_array(
            read_case(convert_dataset(nnunet_directories, "luna16", source, "--lidc-xml", directory), SERIES)
        ).sum()
        == 21 + 2 * 9
    )
    assert "so it is a sphere" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (lambda: make_lidc_xml(root="IdriReadMessage"), "has no contours for 1"),
        (lambda: make_lidc_xml([make_square_roi(12, 6, 2)])[:-30], "a.xml is not an LIDC"),
        (lambda: '<!DOCTYPE a [<!ENTITY b "text">]>' + make_lidc_xml(), "DOCTYPE"),
        (lambda: " " * (MAX_XML_BYTES + 1), "limit of 16 MiB"),
        (lambda: make_lidc_xml([make_square_roi(12, 6, MAX_POINTS // 7)]), "limit of 5,000 points"),
        (lambda: make_lidc_xml([make_square_roi(12, 6, 2, z="nan")]), "imageZposition"),
        (lambda: make_lidc_xml([make_square_roi(10**6, 6, 2)]), "a.xml is not an LIDC"),
        (lambda: make_lidc_xml([make_square_roi(300, 6, 2)]), "do not fit the slices"),
        (lambda: "<a>" * 100_000 + "</a>" * 100_000, "has no contours"),
        (lambda: "<a>" * 2_000_000, "limit of 1,000,000 tags"),
    ],
)
def test_convert_luna16_rejects_invalid_xml(source, nnunet_directories, capsys, text, expected_error):
    write_scan(source)
    assert expected_error in get_conversion_error(
        nnunet_directories, capsys, "luna16", source, "--lidc-xml", write_xml_directory(source, a=text())
    )


def test_convert_luna16_converts_or_rejects_corrupt_xml(source, nnunet_directories):
    write_scan(source)
    data, directory = make_lidc_xml([make_square_roi(12, 6, 2)]).encode(), write_xml_directory(source)
    digits = [offset for offset, byte in enumerate(data) if chr(byte).isdigit()]
    copies = [data[:offset] + text + data[offset + 1 :] for offset in digits[::3] for text in (b"", b"-9", b"9e300")]
    statuses = set()
    for number, copy in enumerate([*copies, *iter_corrupt_copies(data, 30, len(data))], 1):
        (directory / "a.xml").write_bytes(copy)
        statuses.add(run_convert("luna16", source, "--lidc-xml", directory, "-d", number))
    assert statuses == {0, 1}


def test_convert_luna16_matches_reference_vote_on_real_nodule(source, nnunet_directories, real_data):
    series = "1.3.6.1.4.1.14519.5.2.1.6279.6001.179049373636438705059720603192"
    scan = read_image(real_data / "lidc" / "dicom" / "LIDC-IDRI-0001")
    save_volume(scan, source / "subset0" / f"{series}.mhd")
    options = "--annotations", real_data / "luna16" / "annotations.csv", "--lidc-xml", real_data / "lidc" / "xml"
    dataset = convert_dataset(nnunet_directories, "luna16", source, *options, "--lungs")

    votes, pixels = np.zeros((16, 512, 512), int), np.mgrid[280:350, 330:400].reshape(2, -1).T
    for roi in ElementTree.parse(real_data / "lidc" / "xml" / "185" / "069.xml").iterfind(".//{*}roi"):
        ring = [(int(edge[0].text), int(edge[1].text)) for edge in roi.iterfind("{*}edgeMap")]
        z = scan.TransformPhysicalPointToIndex((0, 0, float(roi.findtext("{*}imageZposition"))))[2]
        for x, y in set(map(tuple, pixels[Polygon(ring).contains_points(pixels)].tolist())) - set(ring):
            votes[z, y, x] += 1 if roi.findtext("{*}inclusion") == "TRUE" else -1
    nodule = to_array(read_case(dataset, series)) > 0
    assert nodule[7, 367, 316]
    assert np.array_equal(nodule, votes >= 2)
    assert to_array(read_case(dataset, series, 1))[nodule].all()


def test_convert_luna16_reports_path_inside_archive(source, nnunet_directories, capsys):
    write_scan(source).with_suffix(".raw").write_bytes(b"short")
    zip_directory(source)
    archive = source.with_suffix(".zip")
    assert str(archive / "LUNA16" / "subset0" / SERIES) in get_conversion_error(
        nnunet_directories, capsys, "luna16", archive
    )
