"""What a benchmark plans and reports, without real training."""

import gzip
import os
import shutil
from types import SimpleNamespace

import psutil
import pytest
import SimpleITK as sitk

from nnunet_ext import convert_folder, run_benchmark
from nnunet_ext.benchmark.candidates import create_candidates, create_paper_candidates
from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.leakage import assign_cases
from nnunet_ext.benchmark.prediction_task import PredictionTask
from nnunet_ext.benchmark.task_planner import BenchmarkOptions, BenchmarkPlan
from nnunet_ext.cli import main
from nnunet_ext.datasets.fold_provenance import record_outdated_folds
from nnunet_ext.formats.case_files import list_masks
from nnunet_ext.formats.case_list import compute_splits_digest
from nnunet_ext.formats.digests import compute_image_file_digest, compute_legacy_digest
from nnunet_ext.formats.fold_record import record_validation
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.trainers.name_parser import list_variants, parse_trainer_name
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.upstream.checkpoint_files import CHECKPOINT_EXTENSIONS, find_checkpoint
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.benchmark.cohort import SHAPE, FakeExecutor, create_plans, write_dataset
from tests.evaluation.builders import create_box, create_image, read_results, write_masks

BASELINE, TGU = "nnUNetTrainer", "nnUNetTrainerTGUNet"
USER_TRAINER = """from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
class nnUNetTrainerEdited(nnUNetTrainer):
    def initialize(self):
        self.initial_lr = %s
        super().initialize()
"""
pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(autouse=True)
def _accept_fake_predictions(monkeypatch):
    monkeypatch.setattr(PredictionTask, "find_masks", lambda t: list_masks(t.target) if t.target.exists() else {})


def run_fake(raw, rows=(), failing="no task", dataset=1, **options):
    """Return the outcome and the names of the tasks that ran."""
    executor = FakeExecutor(raw, failing)
    outcome = run_benchmark(dataset, "3d_fullres", rows, output=raw.parent / "out", executor=executor, **options)
    return outcome, executor.task_names


def create_plan(raw, rows, configuration="3d_fullres", **options):
    return BenchmarkPlan(1, create_candidates(rows, configuration), raw.parent / "out", BenchmarkOptions(**options))


def edit_json(path, **entries):
    write_json(path, read_json(path) | entries)


@pytest.mark.parametrize("paper", PAPERS)
def test_paper_candidates_cover_all_ablation_rows(paper):
    rows = create_paper_candidates(paper)
    names = [parse_trainer_name(row.name) for row in rows]
    unpublished = {"denseTEM", "depthwiseTEM"}
    assert {name.variant for name in names} == {None, *list_variants(names[0].network)} - unpublished
    assert all(name.paper for name in names)
    assert {row.model.plans for row in rows} == {f"nnUNetPlans_{paper}"}


@pytest.mark.parametrize("trainer", ["nnUNetTrainerMine_Muon", "nnUNetTrainerDA5"])
def test_candidates_add_length_and_seeds_to_any_trainer(trainer):
    (row,) = create_candidates([trainer], "2d", seeds=2, length="9steps")
    assert list(row.trainers) == [f"{trainer}_9steps_seed{n}" for n in (1, 2)]


def test_candidates_repeat_only_rows_without_plans():
    rows = create_candidates(["A", "B__own", "A__x"], "2d", ["x", "y"])
    assert [row.name for row in rows] == ["A__x", "B__own", "A__y"]
    assert [str(row.model) for row in create_candidates(["A__x__2d"])] == ["A__x__2d"]
    with pytest.raises(UserError, match="B has no configuration"):
        create_candidates(["A__x__2d", "B"])


def test_dry_run_prints_plan_and_writes_nothing(raw, capsys):
    before = set(raw.parent.rglob("*"))
    command = f"benchmark -d 1 --paper tgunet --seeds 2 --length 9steps -f 1 --dry-run -o {raw.parent / 'out'}"
    assert main(command.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "  preprocess nnUNetPlans_tgunet 3d_fullres"
    assert lines[2] == f"  {TGU}_plain_paper_9steps_seed1: fold 1 train"
    assert len(lines) == 13
    assert set(raw.parent.rglob("*")) == before


@pytest.mark.slow
def test_benchmark_isolates_failures_and_repeats_no_task(raw):
    rows = [BASELINE, TGU, "nnUNetTrainerTGUnet", "nnUNetTrainerFast"]
    outcome, tasks = run_fake(raw, rows, failing=f"{BASELINE}.fold_0")
    assert len(tasks) == 7
    assert list(outcome.summary["models"]) == [TGU, "nnUNetTrainerFast"]
    assert f"Did you mean {TGU}" in outcome.failures["nnUNetTrainerTGUnet"]
    assert "The baseline is therefore TGU-Net." in outcome.summary["notes"]
    outcome, tasks = run_fake(raw, rows)
    assert tasks == [f"{BASELINE}.fold_0"]
    assert (outcome.summary["baseline"], outcome.summary["cases"]) == (BASELINE, 6)
    assert set(outcome.summary["models"][BASELINE]["cost"].values()) == {None}  # Nothing was recorded.


@pytest.mark.parametrize("extension", CHECKPOINT_EXTENSIONS)
def test_training_task_state_follows_file_content(raw, extension):
    (task,) = create_plan(raw, [BASELINE], folds=[0]).training_tasks[BASELINE]
    states, final = [task.state], task.target / f"checkpoint_final{extension}"
    (task.target / "validation").mkdir(parents=True)
    for name in (f"checkpoint_latest{extension}", final.name, "validation/summary.json"):
        (task.target / name).touch()
        states.append(task.state)
    assert states == ["train", "resume", "validate", "done"]
    os.utime(task.target / "validation/summary.json", (0, 0))  # as after a copy
    assert task.state == "done"
    log = "2030-01-01 10:00:00: Validation complete\n2030-01-02 10:00:00: Training done.\n"
    (task.target / "training_log_1.txt").write_text(log)
    assert task.state == "validate"
    record_validation(task.target)
    assert task.state == "done"
    final.write_bytes(b"other weights")
    assert task.state == "validate"


def test_benchmark_combines_seeds_and_plans(raw):
    summary = run_fake(raw, [BASELINE], plans=["nnUNetPlans", "nnUNetResEncUNetMPlans"], seeds=2, folds=[0])[0].summary
    assert summary["comparisons"][0]["runs"] == [2, 2]
    assert summary["models"][f"{BASELINE}__nnUNetPlans"]["runs"] == [f"{BASELINE}_seed{n}__nnUNetPlans" for n in (1, 2)]


def test_benchmark_trains_named_rows_and_their_ensemble(raw):
    rows = [BASELINE, f"{BASELINE}__nnUNetResEncUNetLPlans", f"{BASELINE}__nnUNetPlans__2d"]
    write_dataset(raw, "Dataset002_Other", ["new"], seed=1)
    run_fake(raw, rows, folds=[0])
    assert {path.name for path in BenchmarkDataset(1).results_directory.iterdir()} == {
        f"{BASELINE}__{name}"
        for name in ("nnUNetPlans__3d_fullres", "nnUNetResEncUNetLPlans__3d_fullres", "nnUNetPlans__2d")
    }
    outcome, tasks = run_fake(raw, rows, folds=[0], ensemble=True, test=2)
    assert [name.partition(".")[2] for name in tasks] == [
        *["fold_0"] * 3,
        "validation",
        *["test_0"] * 3,
        "Dataset002_Other",
    ]
    for summary in (outcome.summary, read_results(raw.parent / "out" / "validation")[0]):
        assert [model["title"] for model in summary["models"].values()][2:] == ["nnU-Net (nnUNetPlans, 2d)", "Ensemble"]
        assert (summary["models"]["ensemble"]["mean_dice"], len(summary["comparisons"])) == (1, 3)
        assert "Ensemble is the mean of the other 3 models' probabilities." in summary["methods"]
    assert run_fake(raw, rows, folds=[0], ensemble=True, test=2)[1] == []


def test_report_states_loss_and_every_departure_from_default_plans(raw):
    directory, plans = BenchmarkDataset(1).preprocessed_directory, create_plans("small")
    architecture = {"features_per_stage": [8, 16], "n_stages": 2, "strides": [1, 2], "kernel_sizes": [1, 3]}
    changes = {"batch_size": 4, "unknown_key": "x", "architecture": {"arch_kwargs": architecture}}
    plans["configurations"]["3d_fullres"] |= changes
    write_json(directory / "small.json", plans)
    rows = [BASELINE, f"{BASELINE}__small"]
    run_fake(raw, rows, folds=[0])
    losses = ["DeepSupervisionWrapper(\n  (loss): DC_and_CE_loss(\n  (ce): X()))", "FocalLoss()"]
    for fold, loss in zip(sorted(BenchmarkDataset(1).results_directory.glob("*/fold_0")), losses, strict=True):
        write_json(fold / "debug.json", {"loss": loss})
    summary = run_fake(raw, rows, folds=[0], names=["A", "B"])[0].summary
    expected = (
        "The loss was Dice + cross-entropy for A; FocalLoss for B. Departures from nnU-Net's default plans: none "
        "for A; features by stage 8/16 (default 32/64/128), stages 2 (default 3), batch size 4 (default 2), unknown "
        "key x, kernel sizes 1/3 (default 3/3/3) for B."
    )
    assert expected in summary["methods"]
    (caption,) = (line for line in (raw.parent / "out" / "table.tex").read_text().splitlines() if "\\caption" in line)
    assert expected in caption


@pytest.mark.slow
def test_preprocessing_task_creates_residual_encoder_plans(raw, single_process):
    (task,) = create_plan(raw, [f"{BASELINE}__nnUNetResEncUNetMPlans"]).preprocessing_tasks.values()
    task.run()
    assert task.is_done()
    plans = BenchmarkDataset(1).load_plans("nnUNetResEncUNetMPlans")
    assert plans["configurations"]["3d_fullres"]["architecture"]["network_class_name"].endswith("ResidualEncoderUNet")


def test_dataset_without_splits_gets_upstream_splits(raw):
    from nnunetv2.utilities.crossval_split import generate_crossval_split

    (raw / "Dataset001_Toy" / "splits_final.json").unlink()
    assert BenchmarkDataset(1).splits == generate_crossval_split([f"toy_{n}" for n in range(6)], seed=12345, n_splits=5)


def test_benchmark_reports_finished_runs_without_raw_data(raw):
    run_fake(raw, [BASELINE])
    shutil.rmtree(raw / "Dataset001_Toy")
    outcome, tasks = run_fake(raw, [BASELINE])
    assert (outcome.summary["cases"], tasks) == (6, [])


def test_benchmark_reuses_folds_after_recompression(raw):
    run_fake(raw, [BASELINE], folds=[0])
    for path in raw.rglob("*.nii.gz"):
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), 0))
    outcome, tasks = run_fake(raw, [BASELINE])
    assert (outcome.failures, tasks) == ({}, [f"{BASELINE}.fold_1"])


def test_benchmark_rejects_fold_whose_masks_changed_during_training(raw, monkeypatch):
    def train_and_edit_mask(executor, task, train=FakeExecutor._train):
        train(executor, task)
        shutil.copyfile(*(raw / "Dataset001_Toy" / "labelsTr" / f"toy_{index}.nii.gz" for index in (3, 1)))

    monkeypatch.setattr(FakeExecutor, "_train", train_and_edit_mask)
    assert "masks (toy_1)" in run_fake(raw, [BASELINE], folds=[0])[0].failures[BASELINE]


def test_benchmark_rejects_fold_of_other_splits(raw):
    run_fake(raw, [BASELINE])
    path = BenchmarkDataset(1).preprocessed_directory / "splits_final.json"
    write_json(path, read_json(path)[::-1])
    outcome, _ = run_fake(raw, [BASELINE])
    assert outcome.summary is None
    assert "changed: validation cases" in outcome.failures[BASELINE]


def test_benchmark_flags_patient_leakage_in_published_splits_and_rejects_it_in_others(raw):
    patients, splits = {"toy_0": "a", "toy_1": "a"}, read_json(raw / "Dataset001_Toy" / "splits_final.json")
    write_dataset(raw, patients=patients)
    with pytest.raises(UserError, match="validates on toy_0 after training on the same patients"):
        run_fake(raw, [BASELINE], folds=[0])
    write_dataset(raw, patients=patients, published_splits=compute_splits_digest(splits))
    outcome, _ = run_fake(raw, [BASELINE], folds=[0])
    assert "the folds that validate on toy_0 trained on those patients" in outcome.summary["notes"][0]


@pytest.mark.parametrize("has_case_list", [True, False])
def test_benchmark_never_tests_fold_on_its_training_scan(raw, has_case_list):
    lits, ircadb = ("liver_28", "liver_29", "liver_50", "liver_51"), ("ircadb_1", "ircadb_2", "ircadb_3", "ircadb_4")
    case_list = {"patients": {"liver_28": "a"}, "same_as": {"liver_28": "ircadb_1", "liver_29": "ircadb_2"}}
    training = write_dataset(raw, "Dataset003_Liver", lits, 1, **case_list if has_case_list else {})
    test = write_dataset(raw, "Dataset103_IRCADb", ircadb, 2)
    copy = sitk.DICOMOrient(sitk.ReadImage(training / "imagesTr/liver_51_0000.nii.gz", sitk.sitkInt16), "SAR")
    sitk.WriteImage(copy, test / "imagesTr/ircadb_4_0000.nii.gz")
    both = assign_cases(BenchmarkDataset(3), BenchmarkDataset(103), ["0", "1"])
    assert both.cases == {("0",): ["ircadb_1"], ("1",): ["ircadb_2", "ircadb_4"], ("0", "1"): ["ircadb_3"]}

    outcome, _ = run_fake(raw, [BASELINE], dataset=3, folds=[0], test=103)
    assert outcome.summary["left_out"] == {
        "ircadb_2": "it is liver_29 of Dataset003_Liver, on which fold 0 trained. It is not scored.",
        "ircadb_4": "it is liver_51 of Dataset003_Liver, on which fold 0 trained. It is not scored.",
    }
    assert [row["case"] for row in read_results(raw.parent / "out")[1]] == ["ircadb_1", "ircadb_3"]
    assert [row["case"] for row in read_results(raw.parent / "out" / "validation")[1]] == ["liver_28", "liver_50"]
    assert "it is liver_29" in (raw.parent / "out" / "report.html").read_text(encoding="utf-8")

    plans = BenchmarkDataset(3).load_plans("nnUNetPlans")
    plans["configurations"]["3d_fullres"]["previous_stage"] = "3d_lowres"
    write_json(BenchmarkDataset(3).preprocessed_directory / "nnUNetPlans.json", plans)
    with pytest.raises(UserError, match="first stage predicts with all its folds"):
        run_fake(raw, [BASELINE], dataset=3, test=103)
    assert "configuration 3d_lowres first" in run_fake(raw, [TGU], dataset=3)[0].failures[TGU]


def test_benchmark_recognizes_training_cases_that_were_converted_again(raw, tmp_path):
    run_fake(raw, [BASELINE], folds=[0])
    dataset = BenchmarkDataset(1)
    fold = next(dataset.results_directory.glob("*/fold_0"))
    dataset.get_fold_provenance(fold).record_start()
    for case, name in {"toy_0": "unseen", "toy_1": "trained"}.items():
        images = {name: dataset.images[case][0], f"{name}_mask": dataset.masks[case]}
        write_masks(tmp_path / "export", {stem: sitk.ReadImage(path) for stem, path in images.items()}, ".nrrd")
    convert_folder(tmp_path / "export", ["box"], number=2, channels=["MR"])
    summary = run_fake(raw, [BASELINE], folds=[0], test=2)[0].summary
    assert (summary["cases"], ["it is toy_1" in reason for reason in summary["left_out"].values()]) == (1, [True])
    with pytest.raises(UserError, match=r"was trained on \S*trained"):
        run_fake(raw, [f"{BASELINE}_finetune"], dataset=2, pretrained_weights=find_checkpoint(fold))


def test_assign_cases_excludes_other_scans_of_a_duplicate_patient_without_raw_data(raw):
    run_fake(raw, [BASELINE], folds=[0])
    dataset = BenchmarkDataset(1)
    dataset.get_fold_provenance(next(dataset.results_directory.glob("*/fold_0"))).record_start()
    test = write_dataset(raw, "Dataset002_Other", ("a", "b", "c"), 1, patients={"a": "x", "b": "x", "c": "y"})
    shutil.copyfile(dataset.images["toy_1"][0], test / "imagesTr" / "a_0000.nii.gz")
    shutil.rmtree(dataset.directory)
    cases, excluded = assign_cases(BenchmarkDataset(1), BenchmarkDataset(2), ["0"])
    assert cases == {("0",): ["c"]}
    assert [reason.partition(" of ")[0] for reason in excluded.values()] == [
        "it is toy_1",
        "it shares its patient with toy_1",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-d 9", "dataset 9"),
        ("-f 2", "has no fold 2"),
        ("-f all", "has no fold all"),
        ("--disable_tta", "applies only to a test set"),
        ("--test 1", "need masks in labelsTs"),
        ("--test 2 -f all", "trained on every case"),
        ("--test 3", "other labels"),
        ("--test 4", "other channels"),
        ("--test 5", "other channels (CT) than Dataset001_Toy (MR)"),
        ("--test 6", "other labels than Dataset001_Toy (box for ball)"),
        ("--seeds 2 -tr nnUNetTrainer_seed1", "already has a seed"),
        ("-tr nnUNetTrainerFast_finetune", "no weights to start from"),
        ("--stock", "added to a paper's table"),
        ("--names a b", "expected 1 distinct names"),
        ("--ensemble", "has 1 distinct rows, expected at least 2"),
        ("--organs liver", "expected one of the labels box"),
        ("-p other --width 4", "cannot be downscaled"),
        ("--length 5", "like 200steps"),
        ("--partition gpu", "without --slurm"),
        ("-device cpu -num_gpus 2", "0 CUDA GPUs"),
        ("-tr ../escape", "bare name"),
        ("-tr a__b__c__d", "bare name"),
        ("-p other", "no other.json"),
    ],
)
def test_benchmark_rejects_invalid_arguments_before_any_work(raw, capsys, options, message):
    write_dataset(raw, "Dataset002_Copy")
    for name, entries in {
        "3_Other": {"labels": {"background": 0, "a": 1, "b": 2}},
        "4_Two": {"channel_names": {"0": "T1", "1": "T2"}},
        "5_CT": {"channel_names": {"0": "CT"}},
        "6_Ball": {"labels": {"background": 0, "ball": 1}},
    }.items():
        edit_json(write_dataset(raw, f"Dataset00{name}", ["a"], seed=1) / "dataset.json", **entries)
    shutil.copyfile(*(raw / "Dataset004_Two" / "imagesTr" / f"a_000{channel}.nii.gz" for channel in (0, 1)))
    before = set(raw.parent.rglob("*"))
    command = ["benchmark", "-d", "1", "-c", "2d", "-tr", BASELINE, "-o", str(raw.parent / "out"), *options.split()]
    assert main(command) == 1
    assert message in capsys.readouterr().err
    assert set(raw.parent.rglob("*")) == before


def test_corrected_masks_invalidate_data_and_unrecorded_folds(raw):
    run_fake(raw, [BASELINE], folds=[0])
    shutil.copyfile(raw / "Dataset001_Toy/labelsTr/toy_3.nii.gz", raw / "Dataset001_Toy/labelsTr/toy_1.nii.gz")
    for is_preprocessed in (False, True):
        plan = create_plan(raw, [BASELINE, TGU], folds=[0])
        assert "masks (toy_1)" in plan.rejections[BASELINE]
        (task,) = plan.preprocessing_tasks.values()
        assert task.is_done() == is_preprocessed
        model, directory = plan.training_tasks[BASELINE][0].model_directory, plan.dataset.preprocessed_directory
        shutil.copyfile(directory / "nnUNetPlans.json", model / "plans.json")
        record_outdated_folds(model, directory, plan.dataset.raw)  # as preprocessing does
        list(FakeExecutor(raw).run([task]))


@pytest.mark.slow
def test_benchmark_flags_previous_revision_and_adds_no_folds_to_it(raw):
    rows = [BASELINE, TGU]
    run_fake(raw, rows, folds=[0])  # without a record, as the first release left them
    outcome, _ = run_fake(raw, rows, folds=[0])
    assert "another revision of the trainer, which trained differently: TGU-Net." in outcome.summary["notes"][0]
    outcome, tasks = run_fake(raw, rows)
    assert (tasks, "different revisions" in outcome.failures[TGU]) == ([f"{BASELINE}.fold_1"], True)


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_benchmark_never_reports_edited_trainer_with_old_weights(raw, tmp_path, monkeypatch, is_recorded):
    row, path = "nnUNetTrainerEdited", tmp_path / "trainers" / "edited_trainer.py"
    path.parent.mkdir()
    monkeypatch.setenv("nnUNet_extTrainer", str(path.parent), prepend=os.pathsep)
    path.write_text(USER_TRAINER % "0.01")
    list(FakeExecutor(raw).run((plan := create_plan(raw, [row], folds=[0])).preprocessing_tasks.values()))
    if is_recorded:
        plan.dataset.get_fold_provenance(plan.training_tasks[row][0].target).record_start()
    notes = run_fake(raw, [row], folds=[0])[0].summary["notes"]
    assert any("code could not be compared" in note for note in notes) != is_recorded
    path.write_text(USER_TRAINER % "1e-2  # the same value")
    assert run_fake(raw, [row], folds=[0])[0].failures == {}
    path.write_text(USER_TRAINER % "0.001")
    outcome, tasks = run_fake(raw, [row], folds=[0])
    assert (outcome.summary, tasks, "trainer code" in outcome.failures[row]) == (None, [], True)
    path.unlink()
    assert "cannot be loaded" in run_fake(raw, [row], folds=[0])[0].failures[row]


def test_benchmark_excludes_own_test_cases_of_training_patients(raw):
    directory = write_dataset(raw, patients={"toy_1": "a", "new_1": "a", "new_2": "b"})
    other = write_dataset(raw.parent, cases=("new_1", "new_2"), seed=1)
    for kind in ("images", "labels"):
        (other / f"{kind}Tr").rename(directory / f"{kind}Ts")
    summary = run_fake(raw, [BASELINE], folds=[0], test=1)[0].summary
    assert (summary["cases"], list(summary["left_out"])) == (1, ["new_1"])


def test_benchmark_matches_swapped_test_labels_by_name(raw):
    for name, labels in {"Dataset001_Toy": {"box": 1, "lid": 2}, "Dataset002_Other": {"lid": 1, "box": 2}}.items():
        edit_json(write_dataset(raw, name, seed=len(name)) / "dataset.json", labels={"background": 0, **labels})
    run_fake(raw, [BASELINE], folds=[0], test=2)  # The models label each box 1.
    for path in (raw / "Dataset002_Other" / "labelsTr").iterdir():
        sitk.WriteImage(sitk.ReadImage(path) * 2, path)
    assert run_fake(raw, [BASELINE], folds=[0], test=2)[0].summary["models"][BASELINE]["mean_dice"] == 1


def test_pretrained_weights_go_to_finetuned_rows_and_never_leak(raw):
    run_fake(raw, [BASELINE])
    rows, weights = (
        [TGU, f"{TGU}_finetune"],
        find_checkpoint(next(BenchmarkDataset(1).results_directory.glob("*/fold_0"))),
    )
    plan = create_plan(raw, rows, "2d", folds=[0], pretrained_weights=weights)
    assert [task.pretrained_weights for (task,) in plan.training_tasks.values()] == [None, weights]
    paths = [weights]
    for version, compute_digest in {1: compute_legacy_digest, 2: compute_image_file_digest}.items():
        images = {"x": [compute_digest(raw / "Dataset001_Toy/imagesTr/toy_3_0000.nii.gz")]}
        Provenance({"training cases": ["x"], "images": images}, format=version).write(raw / f"{version}.made_from.json")
        paths.append(shutil.copyfile(weights, raw / f"{version}{weights.suffix}"))
    for path in paths:
        with pytest.raises(UserError, match=r"was trained on .*toy_3"):
            create_plan(raw, rows, "2d", folds=[1], pretrained_weights=path)


@pytest.mark.slow
def test_downscaled_paper_table_has_its_columns_and_postprocessing(raw):
    options = {"paper": "msfanet", "length": "9steps", "comparators": True, "stock": True}
    options |= {"folds": [0], "budget": Budget(width=4)}
    run_fake(raw, **options)
    for path in BenchmarkDataset(1).results_directory.glob("*_shrunk*/fold_0/validation/toy_*"):
        mask = sitk.GetArrayFromImage(sitk.ReadImage(path)) + create_box((7, 15, 15), (1, 1, 1), SHAPE)
        mask[4, 5, 5] = 0
        write_masks(path.parent, {path.name.partition(".")[0]: create_image(mask, (1, 1, 1))})
    summary = run_fake(raw, **options)[0].summary
    assert [model["mean_dice"] for model in summary["models"].values()] == [1] * 7 + [pytest.approx(255 / 256)]
    assert "downscaled in its plans (--width 4) and its length (9 of" in summary["notes"][0]
    table = (raw.parent / "out" / "table.tex").read_text()
    assert "Model & DRC & DS & MSFA & Dice & Global Dice & IoU & VOE & RVD & ASSD (mm) & MSSD (mm)" in table
    assert r"+ DRC + DS & $\surd$ & $\surd$ &  & " in table


def test_training_task_detects_running_training_on_windows(raw, monkeypatch):
    (task,) = create_plan(raw, [BASELINE], "2d", folds=[0]).training_tasks[BASELINE]
    environment = {name.upper(): value for name, value in os.environ.items()}
    argv = ["nnUNetv2_train.exe", "1", "2d", "0"]
    process = SimpleNamespace(pid=7, cmdline=lambda: argv, environ=lambda: environment, cwd=os.getcwd)
    monkeypatch.setattr(psutil, "process_iter", lambda: [process])
    with pytest.raises(UserError, match="Process 7 is training"):
        task.run()
