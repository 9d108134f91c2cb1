from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.trainers.callbacks.interface import LOSS_READ_INTERVALS, Callback, CallbackList


class ResultRecorder(Callback):
    def __init__(self):
        self.results = []

    def on_step_result(self, trainer, result):
        self.results.append(result)


@given(st.integers(1, 60), st.sets(st.integers(1, 60), max_size=4), st.sampled_from([torch.tensor, np.float32]))
def test_callback_list_reports_each_gpu_loss_once_and_late(step_count, flush_steps, convert_loss):
    trainer, recorder = SimpleNamespace(step=0, device=torch.device("cuda")), ResultRecorder()
    callbacks, interval, last_flush = CallbackList(recorder), LOSS_READ_INTERVALS["cuda"], 0
    for step in range(1, step_count + 1):
        callbacks.end_step(trainer, convert_loss(step / 2), step / 4)
        assert min(interval, step - last_flush) <= step - len(recorder.results) < 2 * interval
        if step in flush_steps:
            callbacks.flush_results(trainer)
            last_flush = step
    callbacks.flush_results(trainer)
    assert recorder.results == [(step, step / 2, step / 4) for step in range(1, step_count + 1)]
