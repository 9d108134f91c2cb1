from nnunet_ext.benchmark.resource_usage import read_costs
from nnunet_ext.utils.files import write_json


def format_epoch(index, loss, seconds):
    dice = "[np.float32(0.25), np.float32(nan), np.float32(0.75)]"
    return [f"Epoch {index}", f"train_loss {loss}", f"Pseudo dice {dice}", f"Epoch time: {seconds} s"]


def write_log(file, day, lines):
    file.write_text("".join(f"2030-01-{day:02} 10:00:{n:02}.500000: {line} \n" for n, line in enumerate(lines)))


def test_read_costs_counts_resumed_epochs_once(tmp_path):
    fold = tmp_path / "nnUNetTrainerDA5__nnUNetPlans__2d" / "fold_0"
    write_json(fold / "debug.json", {"num_epochs": "2", "num_iterations_per_epoch": "250", "gpu_name": "A100"})
    write_log(
        fold / "training_log_2030_1_9.txt", 9, [*format_epoch(0, "1e-04", 60.0), *format_epoch(1, 0.3, 99.0), "Epoch 2"]
    )
    validation = ["predicting a", "a, shape", "predicting b", "b, shape", "predicting c", "Validation complete"]
    write_log(fold / "training_log_2030_1_10.txt", 10, [*format_epoch(1, -0.5, 40.5), *validation])
    cost, (curve,) = read_costs([fold])
    assert (cost.steps, cost.training_seconds, cost.prediction_seconds_per_case, cost.device) == (500, 100.5, 2, "A100")
    assert (curve.training_loss, curve.pseudo_dice) == ({250: 1e-4, 500: -0.5}, {250: 0.5, 500: 0.5})
    (fold / "losses.csv").write_text("300,0.4\n400,0.3\n400,-2e-05\n50")  # resumed twice, and then truncated
    assert read_costs([fold])[1][0].training_loss == {250: 1e-4, 300: 0.4, 400: -2e-5}
    (fold / "training_log_2030_1_9.txt").unlink()
    assert read_costs([fold])[0].training_seconds is None
