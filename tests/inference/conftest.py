import pytest

from tests.imaging.builders import save_image
from tests.inference.builders import make_model, make_scan


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    """Random weights leave many near ties, which bfloat16 would break either way."""
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")


@pytest.fixture
def model(tmp_path):
    return make_model(tmp_path / "results")


@pytest.fixture
def scans(tmp_path):
    return save_image(make_scan(), tmp_path / "scans" / "a_0000.nii.gz").parent


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
