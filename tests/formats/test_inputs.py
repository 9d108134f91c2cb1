"""The two files that users write themselves: dataset.json and the table of patients."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.formats.csv_reader import MAX_CSV_BYTES
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.patient_groups import read_groups
from nnunet_ext.utils.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na,1\nb,1\nc,2\n",
        "\ufeffcase;patient\r\na;1\r\nb;1\r\n;\r\nc;2",
        "case\tpatient\ra\t1\rb\t1\rc\t2\r",
        'Our cohort,,\n\n Patient ,Site,CASE\n1,"Bonn,\nEast",a.nii.gz\n1,,b\n 2 ,, "c"\n9,,other\n',
        "sep=;\ncase;patient\na;1\nb;1\ncase;patient\nc;2\nc;2\n",
    ],
)
def test_read_groups_accepts_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "groups.csv").write_bytes(text.encode())
    assert read_groups(tmp_path / "groups.csv", "abc") == {"a": "1", "b": "1", "c": "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,1\nb,2\n", "no header"),
        (b"case,patient\na,1\n", "no patient for b"),
        (b"case,patient\na,1\nb,\n", "line 3 has no value for patient"),
        (b"case,patient\na,1\nb,2\na,3\n", "line 4 gives the case a a second patient"),
        (b"case,patient\na,Doe, J\nb,2\n", "line 2 has more cells"),
        (b"case,patient,patient\na,1,1\nb,2,1\n", "two columns"),
        ("case,patient\na,1\nb,2\n".encode("utf-16"), "CSV UTF-8"),
        pytest.param(b"x" * (MAX_CSV_BYTES + 1), "limit of 16 MiB", id="too large"),
    ],
)
def test_read_groups_rejects_ambiguous_table(tmp_path, content, message):
    (tmp_path / "groups.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_groups(tmp_path / "groups.csv", "ab")


def test_labels_parses_values_and_regions(tmp_path):
    file = tmp_path / "dataset.json"
    file.write_text('{"labels": {"background": 0, "liver": "1", "tumour": [2.0], "ignore": 3}}', encoding="utf-8-sig")
    labels = DatasetJson.read(file).labels
    assert (labels.regions, labels.names, labels.ignore) == ({"1": (1,), "2": (2,)}, {"1": "liver", "2": "tumour"}, 3)
    file.write_text('{"labels": {"background": 0, "liver": [1, 2], "tumour": 2}}')
    assert DatasetJson.read(file).labels.regions == {"liver": (1, 2), "tumour": (2,)}
    file.write_text('{"labels": {"0": "background", "1": "liver"}}')
    with pytest.raises(UserError, match="a name to an integer"):
        _ = DatasetJson.read(file).labels


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["labels", "ignore", "a"]), inner),
)


@given(ANY_JSON, st.text('ab,;"\n\r\t\x00 1', max_size=30))
def test_readers_raise_only_user_errors_on_fuzzed_input(tmp_path_factory, labels, rows):
    file = tmp_path_factory.mktemp("fuzz") / "file"
    for content in (labels, {"labels": labels}):
        file.write_text(json.dumps(content))
        with suppress(UserError):
            assert all(
                min(values) >= 0 and max(values) > 0 for values in DatasetJson.read(file).labels.regions.values()
            )
    file.write_text(f"case,patient\n{rows}")
    with suppress(UserError):
        assert read_groups(file, "a")["a"]
