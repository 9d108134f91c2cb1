"""The names at the top of the package, called as from a notebook: with strings for paths."""

import ast
import pkgutil
from pathlib import Path

import pytest

import nnunet_ext
from tests.dataset_conversion.downloads import make_abdomen, make_volume, save_volume
from tests.evaluation.builders import write_shifted_cohort


def test_type_checking_imports_match_lazy_exports():
    tree = ast.parse(Path(nnunet_ext.__file__).read_text())
    imports = [
        (node.module, alias) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    declared = {alias.asname or alias.name: pkgutil.resolve_name(f"{module}:{alias.name}") for module, alias in imports}
    assert declared == {name: getattr(nnunet_ext, name) for name in nnunet_ext.__all__ if name != "register"}
    assert set(nnunet_ext.__all__) <= set(dir(nnunet_ext))
    assert not hasattr(nnunet_ext, "segmnet")


@pytest.fixture
def lits(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    for prefix, array in zip(("volume", "segmentation"), make_abdomen(), strict=True):
        save_volume(make_volume(array), tmp_path / "LiTS" / f"{prefix}-0.nii")
    return "~/LiTS"


def test_convert_lits_accepts_one_source_and_validates_labels(lits, nnunet_directories):
    with pytest.raises(nnunet_ext.UserError, match="labels is 'tumor', expected one of liver-tumour, liver, regions"):
        nnunet_ext.convert_lits(lits, labels="tumor")
    assert (nnunet_ext.convert_lits(lits) / "labelsTr" / "liver_0.nii.gz").is_file()


def test_convert_folder_writes_dataset_unless_dry_run(lits, nnunet_directories, capsys):
    assert nnunet_ext.convert_folder(lits, ["liver", "tumour=2"], dry_run=True) is None
    assert "1 cases of 1 patients" in capsys.readouterr().out
    assert not any(nnunet_directories["nnUNet_raw"].iterdir())
    assert nnunet_ext.convert_folder(lits, "liver=1,2") == nnunet_directories["nnUNet_raw"] / "Dataset500_Cohort"


def test_evaluate_accepts_one_directory(tmp_path):
    reference, masks = (
        str(write_shifted_cohort(tmp_path / name, shift, cases=1)) for name, shift in {"a": 0, "b": 1}.items()
    )
    summary = nnunet_ext.evaluate(reference, masks, str(tmp_path / "report"), metric="iou")
    assert (summary["metric"], summary["models"]["b"]["mean_dice"]) == ("iou", 0.75)
