import os
import pickle
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find_trainer

import nnunet_ext
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.name_parser import NETWORKS, list_variants, parse_trainer_name, split_suffixes
from nnunet_ext.trainers.registry import get_trainer_class
from tests.trainers.cohort import load_fold_checkpoint, train

USER_MODULE = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.registry import with_suffixes

class nnUNetTrainerFirst(ExtTrainer): ...
class nnUNetTrainerFirst_NoMirroring(ExtTrainer): ...
class nnUNetTrainerSecond(ExtTrainer): ...
class nnUNetTrainerPlain(nnUNetTrainer): ...
class UndeclaredTrainer(nnUNetTrainer): ...

__getattr__ = with_suffixes(nnUNetTrainerFirst, nnUNetTrainerFirst_NoMirroring)
__getattr__ = with_suffixes(nnUNetTrainerSecond, nnUNetTrainerPlain)
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "trainers").mkdir()
    (path := tmp_path / "trainers" / "user_trainers.py").write_text(USER_MODULE)
    monkeypatch.setenv("nnUNet_extTrainer", str(path.parent), prepend=os.pathsep)
    return path


@st.composite
def draw_valid_name(draw):
    network = draw(st.sampled_from(list(NETWORKS)))
    parts = [
        st.sampled_from([None, *list_variants(network)]),
        st.sampled_from([None] if network == "Fast" else [None, "paper"]),
        st.sampled_from([None, "Muon"]),
        st.sampled_from([None, "lr3e-4", "lr105e-5"]),
        st.sampled_from([None, "finetune"]),
        st.sampled_from([None, "NoMirroring"]),
        st.none() | st.builds("{}{}".format, st.integers(1, 10**6), st.sampled_from(["steps", "epochs"])),
        st.none() | st.integers(0, 2**40).map("seed{}".format),
    ]
    return "_".join(filter(None, [f"nnUNetTrainer{network}", *map(draw, parts)]))


@given(draw_valid_name())
def test_get_trainer_class_creates_picklable_class_for_valid_name(name):
    trainer = get_trainer_class(name)
    assert trainer.__name__ == str(parse_trainer_name(name)) == name
    assert pickle.loads(pickle.dumps(trainer)) is trainer
    flags = (trainer.batch_norm, trainer.finetune, not trainer.mirroring, trainer.seed is not None)
    assert flags == tuple(part in name for part in ("_paper", "_finetune", "_NoMirroring", "_seed"))
    assert split_suffixes(name).seed == split_suffixes(name.replace("Trainer", "TrainerMy")).seed == trainer.seed


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("TGUNet", None),
        ("TGUNet_paper", 5000),
        ("TGUNet_paper_3epochs", 750),
        ("Fast_7steps", 7),
        ("_333epochs", 83250),
    ],
)
def test_length_suffix_sets_step_count(name, steps):
    assert find_trainer(f"nnUNetTrainer{name}").steps == steps


def test_revision_is_raised_only_for_changed_trainers():
    unchanged, changed = ["Fast", "MSFANet", "_9steps"], ["MSFANet_paper", "TGUNet", "CAUNetPP", "DenseBiFPN"]
    revisions = {
        name: getattr(get_trainer_class(f"nnUNetTrainer{name}"), "revision", 1) for name in unchanged + changed
    }
    assert [name for name, revision in revisions.items() if revision > 1] == changed


def test_baseline_trainer_is_not_accelerated():
    assert not issubclass(find_trainer("nnUNetTrainer_200steps"), ExtTrainer)
    assert find_trainer("nnUNetTrainer_5epochs").__module__.startswith("nnunetv2.")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("TGUnet", "TGUNet"),
        ("TUGNet_40steps", "TGUNet_40steps"),
        ("TGUNet_40step", "TGUNet_40steps"),
        ("TGUNet_1epoch", "TGUNet_1epochs"),
        ("TGUNet_paper_TEM", "TGUNet_TEM_paper"),
        ("MSFANet_seed3_20epochs", "MSFANet_20epochs_seed3"),
        ("CAUNetPP_m1", "CAUNetPP_M1"),
        ("Fast_paper", "Fast"),
        ("_200step", "_200steps"),
        ("_Muon_200steps", "Fast_Muon_200steps"),
        ("Fast_lr0.0025", "Fast_lr25e-4"),
        ("Fast_20steps_lr3e-04", "Fast_lr3e-4_20steps"),
        ("_lr10e-4", "_lr1e-3"),
    ],
)
def test_discovery_suggests_nearest_name_for_typo(typed, expected):
    with pytest.raises(nnunet_ext.UserError, match=rf"Did you mean nnUNetTrainer{expected}[ ?]"):
        find_trainer(f"nnUNetTrainer{typed}")


@pytest.mark.parametrize("name", ["_2000_epochs_DA5NoMirroring", "Missing_200steps", "First_seed1_200steps"])
def test_discovery_raises_upstream_error_for_unknown_name(name, user_module):
    with pytest.raises(RuntimeError, match="Could not find requested nnunet trainer"):
        find_trainer(f"nnUNetTrainer{name}")


def test_with_suffixes_serves_several_classes_and_calls(user_module):
    module = runpy.run_path(str(user_module))
    for name in ("First", "First_NoMirroring", "Second", "Plain"):
        trainer = module["__getattr__"](f"nnUNetTrainer{name}_3steps_seed2")
        assert module[f"nnUNetTrainer{name}"] in trainer.__bases__
        assert (trainer.steps, trainer.seed) == (3, 2)
        assert trainer is module["__getattr__"](trainer.__name__)


@pytest.mark.upstream
@pytest.mark.parametrize(
    "base", ["UndeclaredTrainer", "nnUNetTrainerDA5", "nnUNetTrainer_DASegOrd0_NoMirroring", "nnUNet_Primus_S_Trainer"]
)
def test_discovery_applies_suffixes_to_any_trainer(base, user_module):
    trainer = find_trainer(f"{base}_3epochs_seed2")
    assert (trainer.__name__, trainer.__bases__[-1].__name__) == (f"{base}_3epochs_seed2", base)
    assert (trainer.steps, trainer.seed) == (750, 2)


@pytest.mark.upstream
def test_upstream_variant_trains_with_suffixes_and_own_optimizer(cohort):
    first, second = (train("nnUNetTrainerAdam_lr3e-4_NoMirroring_2steps_seed1") for _ in range(2))
    assert isinstance(first.optimizer, torch.optim.AdamW)
    assert {int(state["step"]) for state in first.optimizer.state.values()} == {2}
    assert first.optimizer.param_groups[0]["lr"] == pytest.approx(3e-4 * 0.5**0.9)
    assert load_fold_checkpoint(first.output_folder)["inference_allowed_mirroring_axes"] is None
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)


def test_upstream_variant_with_suffix_is_picklable():
    trainer = find_trainer("nnUNetTrainerDA5_lr3e-4")
    assert pickle.loads(pickle.dumps(trainer)) is trainer


def test_muon_suffix_requires_ext_trainer(user_module):
    assert find_trainer("nnUNetTrainerSecond_Muon").schedule.optimizer == "Muon"
    with pytest.raises(nnunet_ext.UserError, match="_Muon, which requires a subclass of ExtTrainer"):
        find_trainer("nnUNetTrainerPlain_Muon")
