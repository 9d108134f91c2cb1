import shutil
from types import SimpleNamespace

import pytest

from nnunet_ext.preprocessing.dataset import preprocess_dataset
from nnunet_ext.utils.files import write_json
from tests.preprocessing.builders import write_raw

SAMPLE_COUNT = 10**5


@pytest.fixture(autouse=True)
def sample_count(monkeypatch):
    monkeypatch.setattr("nnunet_ext.preprocessing.fingerprint.SAMPLE_COUNT", SAMPLE_COUNT)
    return SAMPLE_COUNT


@pytest.fixture(scope="session")
def prepared_once(tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    raw = write_raw(root / "nnUNet_raw", orientation="PIR", overwrite_image_reader_writer="SimpleITKIOWithReorient")
    write_json(raw / "splits_final.json", [{"train": ["toy_0", "toy_1"], "val": ["toy_2"]}])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnunet_ext.preprocessing.fingerprint.SAMPLE_COUNT", SAMPLE_COUNT)
        for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            patch.setenv(name, str(root / name))
        preprocess_dataset(7, threads=2)
    return root


@pytest.fixture
def toy(prepared_once, nnunet_directories, tmp_path):
    """The directories of dataset 7, which has been planned and preprocessed."""
    shutil.copytree(prepared_once, tmp_path, dirs_exist_ok=True)
    return SimpleNamespace(**{name[7:]: directory / "Dataset007_Toy" for name, directory in nnunet_directories.items()})
