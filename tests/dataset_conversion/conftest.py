import pytest

from nnunet_ext.cli import main
from tests.imaging.builders import SECRET


@pytest.fixture
def source(tmp_path):
    (tmp_path / "cohort").mkdir()
    return tmp_path / "cohort"


@pytest.fixture
def convert(source, nnunet_directories, capsys):
    """A function that runs ``convert folder``, and returns the dataset or, after a dry run or failure, the output."""

    def run_convert_directory(*options, fails=False):
        status = main(["convert", "folder", str(source), "-d", "7", "-np", "1", *map(str, options)])
        output = "".join(capsys.readouterr())
        assert SECRET not in output
        assert status == fails, output
        if fails or "--dry-run" in options:
            assert not list(nnunet_directories["nnUNet_raw"].iterdir())
            return output
        return nnunet_directories["nnUNet_raw"] / "Dataset007_Cohort"

    return run_convert_directory
