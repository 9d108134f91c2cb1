import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.formats.csv_reader import MAX_CSV_BYTES
from nnunet_ext.formats.luna16_annotations import Finding, read_findings, write_findings
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import iter_corrupt_copies

HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"
TABLE = HEADER + "1.2.3,-128.7,5,-298.25,5.5\n"


def parse_table(directory, content):
    (directory / "annotations.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_findings(directory / "annotations.csv")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , ").upper(),
        "sep=;\nNodules;;\n\n" + HEADER.replace(",", ";") + "1.2.3;-128,7;5;-298,25;5,5\n;;;;\n",
        ',"diameter_mm",seriesuid,note,coordZ,coordY,coordX\n0,"5,5",1.2.3,"a, b",-2.9825E+02,5,-128.7',
        HEADER + TABLE,
    ],
)
def test_read_findings_accepts_spreadsheet_dialects(tmp_path, content):
    assert parse_table(tmp_path, content) == {"1.2.3": [(-128.7, 5, -298.25, 5.5)]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("utf-16"), "CSV UTF-8"),
        (TABLE.removeprefix(HEADER), "no header"),
        (TABLE.replace("diameter_mm", "class"), "no header"),
        (TABLE + "1.2.3,1,2\n", "line 3 has no value for coordZ"),
        (HEADER + "1.2.3,1,5,2,5,3,5,4,5\n", "line 2 has more cells"),
        (TABLE.replace("-128.7", "-1.286.994.211"), "coordX is '-1.286.994.211'"),
        (TABLE.replace("-128.7", "-1286994211"), "lost its decimal point"),
        (TABLE.replace("5.5", "-1"), "diameter_mm is -1, expected 0 to 100"),
        (TABLE.replace("5.5", "5500"), "diameter_mm is 5500"),
        (TABLE.replace("1.2.3", "1.36E+60"), "not a series UID"),
    ],
)
def test_read_findings_rejects_ambiguous_table(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        parse_table(tmp_path, content)


def test_read_findings_rejects_oversized_file(tmp_path):
    with pytest.raises(UserError, match="limit of 16 MiB"):
        parse_table(tmp_path, bytes(MAX_CSV_BYTES + 1))


@given(st.lists(st.builds(Finding, *[st.floats(-2000, 2000)] * 3, st.floats(0.1, 99)), min_size=1, max_size=4))
def test_write_findings_round_trips(tmp_path_factory, findings):
    path = tmp_path_factory.mktemp("table") / "annotations.csv"
    write_findings(path, {"1.2": findings, "1.3": findings}, ["1.2", "1.4"])
    assert read_findings(path) == {"1.2": findings}


def test_read_findings_raises_only_user_errors_on_corrupt_file(tmp_path):
    for copy in iter_corrupt_copies(TABLE.encode(), 300, len(TABLE)):
        with contextlib.suppress(UserError):
            assert all(0 < row.diameter <= 100 for rows in parse_table(tmp_path, copy).values() for row in rows)
