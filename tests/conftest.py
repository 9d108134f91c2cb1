import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from packaging.version import Version

from nnunet_ext.upstream import get_nnunet_version

if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is first imported.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Path prefixes of tests that start programs, or train or convert networks. Other slow tests carry the marker.
SLOW_PATHS = """architectures/ acceleration/ trainers/ benchmark/test_end_to_end benchmark/test_local
benchmark/test_slurm inference/test_upstream_parity inference/test_export inference/test_large_tiles"""
SLOW_FIXTURES = {"real_data", "prepared_once"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    installed_version = Version(get_nnunet_version())
    for item in items:
        path = item.path.relative_to(Path(__file__).parent).as_posix()
        if path.startswith(tuple(SLOW_PATHS.split())) or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        for marker in item.iter_markers("upstream"):
            if installed_version < Version(min_version := marker.kwargs.get("since", "0")):
                item.add_marker(pytest.mark.skip(f"needs nnU-Net {min_version}, and {installed_version} is installed"))


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    """Keep digests and autotuning results out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NNUNET_EXT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans that measurements/README.md describes."""
    directory = Path(os.environ.get("NNUNET_EXT_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("needs the real scans, in NNUNET_EXT_DATA or ../shared/data")
    return directory


@pytest.fixture
def nnunet_directories(tmp_path, monkeypatch):
    """Empty raw, preprocessed and results directories, which the environment variables of nnU-Net point to."""
    directories = {name: tmp_path / name for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    for name, directory in directories.items():
        directory.mkdir()
        monkeypatch.setenv(name, str(directory))
    return directories
