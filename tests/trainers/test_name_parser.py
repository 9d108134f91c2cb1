from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.trainers.name_parser import (
    NETWORKS,
    list_variants,
    parse_trainer_name,
    split_suffixes,
    suggest_trainer_names,
)


@given(
    st.lists(
        st.sampled_from(["TGUNet", "Fast", "_", "paper", "0", "7", "steps", "seed", "TEM", "lr", "e-", ".", "٣", "\n"])
    )
)
def test_parse_trainer_name_round_trips_or_suggestions_are_valid(tokens):
    name = "nnUNetTrainer" + "".join(tokens)
    parsed = parse_trainer_name(name)
    assert parsed is None or str(parsed) == name
    assert str(split_suffixes(name)) == name
    assert all(map(parse_trainer_name, suggest_trainer_names(name)))


@pytest.mark.parametrize("network", NETWORKS)
def test_parse_trainer_name_distinguishes_variants_from_suffixes(network):
    for variant in list_variants(network):
        parsed = parse_trainer_name(f"nnUNetTrainer{network}_{variant}_Muon")
        assert (parsed.network, parsed.variant, parsed.muon) == (network, variant, True)
    assert parse_trainer_name(f"nnUNetTrainer{network}_Muon").variant is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nnUNetTrainer", "nnUNetTrainer_finetune_9steps"),
        ("nnUNetTrainerTGUNet_TEM_paper_seed1", "nnUNetTrainerTGUNet_TEM_paper_finetune_9steps_seed1"),
        ("nnUNetTrainerDA5_10epochs", "nnUNetTrainerDA5_finetune_9steps"),
        ("nnUNetTrainer_DASegOrd0_NoMirroring", "nnUNetTrainer_DASegOrd0_finetune_NoMirroring_9steps"),
        ("My_Trainer_lr25e-4", "My_Trainer_lr25e-4_finetune_9steps"),
    ],
)
def test_split_suffixes_allows_replacing_suffixes_of_any_trainer(name, expected):
    assert str(replace(split_suffixes(name), finetune=True, length=9, unit="steps")) == expected


@pytest.mark.parametrize("name", ["UMambaBot", "_2000_epochs_DA5NoMirroring", "_2000_epochs", "FastKAN", "_seed1_Swin"])
def test_suggest_trainer_names_ignores_third_party_trainers(name):
    assert suggest_trainer_names(f"nnUNetTrainer{name}") == []
