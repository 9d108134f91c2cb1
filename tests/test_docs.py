"""The Python examples in the docs run as written, and the names and links in them resolve."""

import pkgutil
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import nnunet_ext
from nnunet_ext.benchmark.local_executor import LocalExecutor
from tests.benchmark.cohort import FakeExecutor, write_dataset
from tests.imaging.builders import make_ct_slices, save_dicom, save_image
from tests.inference.builders import make_model, make_scan

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
EXAMPLES = {page: re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL) for page, text in PAGES.items()}
# Programs may rely on the import paths that the docs of a release show.
RELEASED = """architectures.unet:SegmentationNetwork architectures.unet:Supervised evaluation.scoring:score_case
imaging.dicom:only_series imaging.dicom:read_series imaging.dicom_seg:write_seg imaging.lungs:lung_mask
imaging.overlay:overlay_png imaging.reading:read_mask inference.predictor:Predictor
preprocessing.finetuning:prepare_finetuning trainers.base:ExtTrainer trainers.losses:SegmentationLoss
trainers.registry:with_suffixes trainers.schedule:Schedule"""
RELEASED_API = """Budget Settings UserError convert_figshare convert_folder convert_ircadb convert_lits convert_luna16
evaluate export list_trainers load_model predict preprocess register run_benchmark run_demo run_doctor segment
write_lung_masks"""


@pytest.fixture
def example_files(tmp_path, nnunet_directories, monkeypatch):
    """A working directory with tiny versions of the files that examples name. A benchmark's training is faked."""
    monkeypatch.chdir(tmp_path)
    nnunet_ext.export(make_model(tmp_path / "trained"), "liver.zip")
    mask = (make_scan() > 0).astype(np.uint8)
    for name in ("scan.nii.gz", "imagesTs/liver_1_0000.nii.gz", "cohort/patient1.nii.gz"):
        save_image(make_scan(), tmp_path / name)
    for name in ("patient1_mask.nii.gz", "labelsTs/liver_1.nii.gz", "cohort/patient1_mask.nii.gz"):
        save_image(mask + (make_scan() > 200), tmp_path / name)
    save_dicom(make_ct_slices(make_scan()), tmp_path / "export" / "patient1")
    write_dataset(nnunet_directories["nnUNet_raw"], "Dataset004_Toy")
    monkeypatch.setattr(LocalExecutor, "run", FakeExecutor(nnunet_directories["nnUNet_raw"]).run)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLES[page] and page != "docs/recipes.md"])
def test_page_examples_run_in_sequence(page, example_files):
    Path("example.py").write_text("\n".join(EXAMPLES[page]), encoding="utf-8")
    runpy.run_path("example.py")


def test_dotted_names_resolve():
    names = {name for text in PAGES.values() for name in re.findall(r"`(nnunet_ext(?:\.\w+)+)", text)}
    for name in names - {"nnunet_ext.pth", "nnunet_ext.start"}:
        pkgutil.resolve_name(name)


def test_public_import_paths_resolve():
    for name in RELEASED.split():
        assert pkgutil.resolve_name(f"nnunet_ext.{name}").__module__ == f"nnunet_ext.{name.partition(':')[0]}"
    assert set(RELEASED_API.split()) <= set(nnunet_ext.__all__)


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings of a page."""
    text = re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    broken_links = []
    for page in [*PAGES, "CHANGELOG.md", "measurements/README.md"]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", (ROOT / page).read_text(encoding="utf-8")):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page}: {path}#{anchor}")
    assert not broken_links, "\n".join(broken_links)


def test_architecture_page_names_existing_paths():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", PAGES["docs/architecture.md"])
    existing = [path.as_posix() + "/" * path.is_dir() for path in [*ROOT.glob("nnunet_ext/**"), *ROOT.glob("tests/**")]]
    assert [path for path in paths if not any(other.endswith(f"/{path}") for other in existing)] == []
    packages = {f"{path.parent.name}/" for path in ROOT.glob("nnunet_ext/*/*.py")}
    assert packages - set(paths) == set()


def test_measurements_readme_lists_every_script():
    listed = re.findall(r"`(\w+\.py)`", (ROOT / "measurements" / "README.md").read_text(encoding="utf-8"))
    assert set(listed) == {path.name for path in ROOT.glob("measurements/*.py")}
