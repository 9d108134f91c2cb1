import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nnunet_ext.trainers.callbacks import progress_bar
from tests.trainers.cohort import create_upstream_predictor, train


@pytest.mark.parametrize("name", ["nnUNetTrainerFast_3steps", "nnUNetTrainer_3steps"])
def test_log_shows_step_loss_and_remaining_time(name, cohort, monkeypatch, capsys):
    monkeypatch.setattr(progress_bar, "LOG_INTERVAL_SECONDS", 0)
    train(name)
    assert re.search(r"Step 2 of 3, loss -?\d\.\d{3}, 0:00:\d\d left", capsys.readouterr().out)


def test_tty_shows_progress_bar(cohort, monkeypatch, capsys):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    train("nnUNetTrainerFast_3steps")
    assert "Step 3 of 3" in terminal.getvalue()
    assert "Step 3 of 3" not in capsys.readouterr().out


def test_training_writes_curves_and_run_metadata(cohort):
    trainer = train("nnUNetTrainerMSFANet_paper_NoMirroring_4steps_seed7")
    curves = EventAccumulator(f"{trainer.output_folder}/tensorboard").Reload()
    points = [(point.step, point.value) for point in curves.Scalars("loss/training")]
    assert [step for step, _ in points] == [1, 2, 3, 4]
    np.testing.assert_allclose(np.loadtxt(f"{trainer.output_folder}/losses.csv", delimiter=","), points, rtol=1e-4)
    assert curves.Scalars("pseudo_dice")[0].value == pytest.approx(trainer.logger.get_value("mean_fg_dice", 0))
    metadata = json.loads(Path(trainer.output_folder, "run.json").read_text())
    assert (metadata["seed"], metadata["step"], metadata["device"]) == (7, 4, "cpu")
    settings = [metadata["settings"][key] for key in ("loss", "optimizer", "learning_rate", "scheduler")]
    assert settings == ["smoothed Dice", "Adam", 1e-4, "staircase"]
    assert metadata["acceleration"]["verdict"]["accelerate"] is True
    assert torch.__version__.startswith(metadata["versions"]["torch"])
    predictor = create_upstream_predictor(trainer)
    assert predictor.allowed_mirroring_axes is None
    assert predictor.network.decoder.seg_layers.shift.tolist() == pytest.approx([0, np.log(3 / 7), np.log(3 / 7)])
