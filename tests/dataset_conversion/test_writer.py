from dataclasses import replace

import pytest

from nnunet_ext.dataset_conversion.writer import CaseData, DatasetMetadata, SourceCase, write_dataset
from nnunet_ext.utils.errors import UserError
from tests.dataset_conversion.downloads import make_abdomen, make_volume

METADATA = DatasetMetadata(7, "Small", "test", ["CT"], {"liver": 1, "tumor": 2})


def load_case():
    scan, labels = make_abdomen()
    return CaseData([make_volume(scan)], make_volume(labels))


def make_failing_loader(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError("No space left on device"), UserError("bad")])
def test_write_dataset_leaves_nothing_after_interruption(nnunet_directories, error):
    raw = nnunet_directories["nnUNet_raw"]

    def load_second_case():
        assert list(raw.rglob("a.nii.gz"))
        assert not list(raw.glob("Dataset*"))
        raise error

    with pytest.raises(type(error)):
        write_dataset(
            METADATA,
            [SourceCase("a", load_case), SourceCase("b", load_second_case), SourceCase("c", load_case)],
            [],
            thread_count=1,
        )
    assert not list(raw.iterdir())


def test_write_dataset_reports_all_invalid_cases(nnunet_directories):
    cases = [
        SourceCase("a", make_failing_loader(UserError("first"))),
        SourceCase("b", load_case),
        SourceCase("c", make_failing_loader(UserError("second"))),
    ]
    with pytest.raises(UserError, match="first\nsecond\nNothing was written"):
        write_dataset(METADATA, cases, [])


@pytest.mark.parametrize(
    ("root", "name"),
    [
        ("nnUNet_raw", "Dataset007_Small"),
        ("nnUNet_raw", "Dataset007_Other"),
        ("nnUNet_preprocessed", "Dataset007_Small"),
        ("nnUNet_results", "Dataset007_Other"),
    ],
)
def test_write_dataset_rejects_id_in_use(nnunet_directories, root, name):
    (nnunet_directories[root] / name).mkdir()
    with pytest.raises(UserError, match=f"{name} already exists"):
        write_dataset(METADATA, [SourceCase("a", load_case)], [])


def test_write_dataset_locks_id_during_conversion(nnunet_directories):
    def load_during_conversion():
        with pytest.raises(UserError, match="Another conversion is writing dataset 7"):
            write_dataset(replace(METADATA, name="Other"), [SourceCase("a", load_case)], [])
        write_dataset(replace(METADATA, dataset_id=8), [SourceCase("a", load_case)], [])
        return load_case()

    write_dataset(METADATA, [SourceCase("a", load_during_conversion)], [])
    assert sorted(path.name for path in nnunet_directories["nnUNet_raw"].iterdir()) == [
        "Dataset007_Small",
        "Dataset008_Small",
    ]


def test_write_dataset_rejects_id_taken_during_conversion(nnunet_directories):
    def load_during_conversion():
        (nnunet_directories["nnUNet_raw"] / "Dataset007_Other").mkdir()
        return load_case()

    with pytest.raises(UserError, match="Dataset007_Other already exists"):
        write_dataset(METADATA, [SourceCase("a", load_during_conversion)], [])
    assert [path.name for path in nnunet_directories["nnUNet_raw"].iterdir()] == ["Dataset007_Other"]


def test_write_dataset_rejects_output_inside_source(nnunet_directories, tmp_path):
    with pytest.raises(UserError, match="inside the source"):
        write_dataset(METADATA, [SourceCase("a", load_case)], [tmp_path])


def test_write_dataset_rejects_undeclared_label(nnunet_directories):
    with pytest.raises(UserError, match="contains the value 2, expected at most 1"):
        write_dataset(DatasetMetadata(7, "Small", "test", ["CT"], {"liver": 1}), [SourceCase("a", load_case)], [])
