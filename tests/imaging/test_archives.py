import io
import pickle
import zipfile

import pytest

from nnunet_ext.imaging.archives import extract_temporarily, walk_files
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import iter_corrupt_copies


def make_zip(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def read_contents(source):
    return {entry.path.relative_to(source).as_posix(): entry.read_bytes() for entry in walk_files(source)}


def test_walk_files_traverses_directories_and_nested_archives(tmp_path):
    inner = make_zip({"liver\\image_0": "inner", "liver/": ""})
    system_files = {"__MACOSX/x": "", "p/._a": "", "Thumbs.db": ""}
    (tmp_path / "all.ZIP").write_bytes(make_zip({"p/masks.zip": inner, "./ü, a.txt": "outer", **system_files}))
    (tmp_path / "plain").write_text("plain")
    (tmp_path / ".DS_Store").touch()
    assert read_contents(tmp_path) == {
        "all.ZIP/p/masks.zip/liver/image_0": b"inner",
        "all.ZIP/ü, a.txt": b"outer",
        "plain": b"plain",
    }
    entry = next(entry for entry in walk_files(tmp_path) if entry.name == "image_0")
    with extract_temporarily(pickle.loads(pickle.dumps(entry))) as path:
        assert path.read_text() == "inner"


def test_walk_files_rereads_replaced_archive(tmp_path):
    for text in (b"old", b"newer"):
        (tmp_path / "a.zip").write_bytes(make_zip({"a": text}))
        assert read_contents(tmp_path) == {"a.zip/a": text}


def test_walk_files_stops_at_symlink_cycle(tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "again").symlink_to(tmp_path, target_is_directory=True)
    assert read_contents(tmp_path) == {"a": b"a"}


@pytest.mark.parametrize("name", ["../a", "b/../../a", "/a", "..\\a", "C:\\a", "C:a", "b/C:a", "\\\\host\\share\\a"])
def test_walk_files_rejects_path_traversal(tmp_path, name):
    (tmp_path / "a.zip").write_bytes(make_zip({"fine": "", name: ""}))
    with pytest.raises(UserError, match="outside its own directory"):
        next(walk_files(tmp_path))


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (make_zip({"a.zip": make_zip({"a.zip": make_zip({"a.zip": make_zip({"a": ""})})})}), "3 nested zip archives"),
        (make_zip({"a.zip": make_zip({"a": bytes(2**23)})}), "compression ratio"),
        (make_zip({"a": "text"}, zipfile.ZIP_BZIP2), "expected Deflate"),
        (make_zip({"a": "text"})[:-30], "truncated"),
        (make_zip({"a": "text"}, zipfile.ZIP_STORED).replace(b"text", b"test"), "truncated"),
    ],
    ids=["nesting", "bomb", "bzip2", "truncated", "checksum"],
)
def test_walk_files_rejects_invalid_archives(tmp_path, data, expected_error):
    (tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(UserError, match=expected_error):
        read_contents(tmp_path)


def test_walk_files_reads_or_rejects_fuzzed_archives(tmp_path):
    original = make_zip({"a": "first", "b.zip": make_zip({"c": "second"})})
    for number, data in enumerate(iter_corrupt_copies(original, 500, within=len(original))):
        (path := tmp_path / f"{number}.zip").write_bytes(data)
        try:
            actual = read_contents(path)
        except UserError:
            continue
        assert set(actual.values()) <= {b"first", b"second", b""}
