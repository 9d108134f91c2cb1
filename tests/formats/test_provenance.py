import os
import sys

import pytest

from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.utils import files
from nnunet_ext.utils.errors import UserError


def test_find_changes_compares_only_shared_entries(tmp_path):
    sources = {"cases": ["a", "b"], "masks": {"a": "1", "b": "0123456789abcdef"}, "plans": {"spacing": [0.7, 1.0]}}
    Provenance(sources, {"note": 1}, result="weights").write(tmp_path / "record.json")
    record = Provenance.read(tmp_path / "record.json", "weights")
    assert record.find_changes({"masks": {"a": "1", "c": "3"}, "plans": {"spacing": (0.70000001, 1.0)}, "new": 1}) == []
    current = {"cases": ["a"], "masks": {"b": "other"}, "plans": {"spacing": [0.71, 1.0]}}
    assert record.find_changes(current) == [
        'cases (["a", "b"] -> ["a"])',
        "masks (b)",
        "plans (spacing: [0.7, 1.0] -> [0.71, 1.0])",
    ]
    assert Provenance.read(tmp_path / "record.json", "other weights") is None
    for content, cause in (([], "corrupt"), (record.to_json() | {"format": 3}, "later nnunet-ext")):
        with pytest.raises(UserError, match=cause):
            Provenance.parse(content, "record.json")


def test_replace_file_retries_on_windows(tmp_path, monkeypatch):
    errors, replace = [PermissionError(), PermissionError()], os.replace

    def replace_when_free(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_when_free)
        patch.setattr(sys, "platform", "win32")
        files.write_json(tmp_path / "a.json", 1)
    assert files.read_json(tmp_path / "a.json") == 1
