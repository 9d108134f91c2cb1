import sys

import pytest

import nnunet_ext
from nnunet_ext.trainers.reference_plans import create_liver_plans
from nnunet_ext.trainers.registry import find_trainer
from nnunet_ext.trainers.trainer_identity import get_trainer_identity
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import run_train_command

FILES = {
    "identity_helpers.py": """
SMOOTHING = 1.0

def compute_weight(count=3):
    return count / 4

def compute_unused():
    return 5
""",
    "identity_trainer.py": '''
import functools
from pathlib import Path

import torch

import identity_helpers
from identity_helpers import SMOOTHING
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.losses import SmoothDice
from nnunet_ext.trainers.schedule import Schedule

ROOT = Path(__file__).parent
OPTIONS = {"gain": 2.0, "names": {"a", "b"}}
HISTORY = []
EXTRA_LOSS = torch.nn.LeakyReLU(0.2)

@functools.cache
def get_gain():
    return OPTIONS["gain"]

class OwnLoss(SmoothDice):
    """The docstring."""

    activation = staticmethod(lambda x: x * 1.5)

    def score(self, logits, truth, counted):
        scores = [super(OwnLoss, self).score(logits, truth, counted) * get_gain() for _ in range(1)]
        return EXTRA_LOSS(scores[0] * identity_helpers.compute_weight() + SMOOTHING)

class nnUNetTrainerIdentity(ExtTrainer):
    loss_class = OwnLoss
    schedule = Schedule("AdamW", 3e-4, "poly")
    seconds_between_checkpoints = 60
    times = {}

    @torch.no_grad()
    def on_epoch_end(self):
        """Another docstring."""
        assert ROOT.exists()
        HISTORY.append(self.step)
        self.times[self.step] = 1
        super().on_epoch_end()

class nnUNetTrainerUnrelated(ExtTrainer):
    steps = 7
''',
}


@pytest.fixture
def write_trainer(tmp_path_factory, monkeypatch):
    """Writes the files, with one replacement, to a new directory in which nnU-Net finds them."""

    def write_files(old="", new=""):
        directory = tmp_path_factory.mktemp("trainers")
        assert any(old in source for source in FILES.values())
        for name, source in FILES.items():
            (directory / name).write_text(source.replace(old, new))
            monkeypatch.delitem(sys.modules, name.removesuffix(".py"), raising=False)
        monkeypatch.setenv("nnUNet_extTrainer", str(directory))
        nnunet_ext.register()

    return write_files


def compute_identity(name="nnUNetTrainerIdentity_2steps"):
    return get_trainer_identity(find_trainer(name), create_liver_plans(), "3d_fullres")


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("", "", False),
        ("docstring.", "text.", False),
        ('        """Another docstring."""\n', "", False),
        ("import torch\n", "import torch  # a comment\n\n\n", False),
        ("(logits, truth, counted) *", "(\n  logits, truth, counted,\n) *", False),
        ('OPTIONS["gain"]', "OPTIONS['gain']", False),
        ("3e-4", "0.0003", False),
        ("steps = 7", "steps = 8", False),
        ("HISTORY = []", "HISTORY = [250]", False),
        ("times = {}", "times = {250: 1}", False),
        ("return 5", "return 6", False),
        ("checkpoints = 60", "checkpoints = 10", False),
        ("3e-4", "3.00001e-4", True),
        ("AdamW", "Adam", True),
        ("+ SMOOTHING", "- SMOOTHING", True),
        ("SMOOTHING = 1.0", "SMOOTHING = 2.0", True),
        ("count=3", "count=2", True),
        ("count / 4", "count / 5", True),
        ('"gain": 2.0', '"gain": 3.0', True),
        ('OPTIONS["gain"]', 'OPTIONS["gain"] ** 2', True),
        ("x * 1.5", "x * 2.5", True),
        ("LeakyReLU(0.2)", "LeakyReLU(0.3)", True),
        ("import SmoothDice", "import FocalDice as SmoothDice", True),
        ("        super().on_epoch_end()", "        super().on_epoch_end()\n        self.loss = None", True),
    ],
)
def test_trainer_identity_tracks_only_effective_code(old, new, is_changed, write_trainer):
    write_trainer()
    original = compute_identity()
    write_trainer(old, new)
    assert (compute_identity() != original) == is_changed


@pytest.mark.parametrize("name", ["nnUNetTrainer", "nnUNetTrainer_2steps", "nnUNetTrainerMSFANet_Muon"])
def test_trainer_identity_without_user_code_is_revision(name):
    assert compute_identity(name) == {"revision": 1, "trainer_settings": None, "trainer_code": None}


def test_trainer_identity_without_source_uses_bytecode():
    def compute_digest(rate):
        namespace = {"__name__": "session", "Base": find_trainer("nnUNetTrainer")}
        exec(f"class Trainer(Base):\n def initialize(self): self.initial_lr = {rate}", namespace)
        return get_trainer_identity(namespace["Trainer"], create_liver_plans(), "2d")["trainer_code"]

    assert compute_digest(0.1) == compute_digest(0.1) != compute_digest(0.2)


def test_train_command_rejects_edited_trainer(cohort, write_trainer):
    name = "nnUNetTrainerIdentity_2steps"
    write_trainer()
    run_train_command(name)
    for old, new, message in [("3e-4", "1e-3", "schedule"), ("count / 4", "count / 5", "code")]:
        write_trainer(old, new)
        for flags, fold in [(["--c"], 0), (["--val"], 0), ([], 1)]:
            with pytest.raises(UserError, match=message):
                run_train_command(name, *flags, fold=fold)
    write_trainer("docstring.", "text.")
    run_train_command(name, fold=1)
