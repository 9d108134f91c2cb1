"""Writes the sentences on training in the methods paragraph, from what the fold directories record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.plan_differences import describe_departures, format_shape
from nnunet_ext.benchmark.resource_usage import read_run_metadata
from nnunet_ext.evaluation.report_inputs import ComparedModel
from nnunet_ext.formats.fold_record import ALL_FOLD, read_fold_record, read_model_sources
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.trainers.name_parser import split_suffixes
from nnunet_ext.upstream.training_logs import read_debug_info

Rows = Sequence[tuple[ComparedModel, Sequence[Path]]]
"""Each model with its fold directories."""

_PACKAGE_TITLES = {"nnunet-ext": "nnunet-ext", "nnunetv2": "nnU-Net", "torch": "PyTorch"}


def describe_training(dataset: BenchmarkDataset, folds: Sequence[str], rows: Rows) -> str:
    """Describe the data and the training of each model. What was not recorded is omitted."""
    cases = {case for fold in folds for subset in ("train", "val") for case in dataset.get_cases(fold, subset)}
    patients = {dataset.patients.get(case) or (case,) for case in cases}
    split = f"in fold {_join_with_and(folds)} of {len(dataset.splits)}"
    split = "without a validation fold" if ALL_FOLD in folds else split
    data = f"The models were trained on {dataset.name} ({len(cases)} cases of {len(patients)} patients), {split}."
    return " ".join([data, *_merge_sentences({model.title: _describe_model(model, paths) for model, paths in rows})])


def describe_setup(dataset: BenchmarkDataset, rows: Rows) -> str:
    """State the loss of each model, and every departure of its plans from nnU-Net's default plans."""
    default_plans, sentences = dataset.default_plans, {}
    for model, (directory, *_) in rows:
        loss = read_run_metadata(directory).settings.get("loss") or read_debug_info(directory).loss_title
        sentences[model.title] = [("The loss was", loss or "not recorded")]
        if plans := dataset.load_model_plans(directory.parent):
            departures = describe_departures(plans, ModelName.parse(directory.parent.name).configuration, default_plans)
            subject = "Departures from nnU-Net's default plans:" if default_plans else "The plans had"
            sentences[model.title].append((subject, ", ".join(departures) or "none"))
    return " ".join(_merge_sentences(sentences))


def _merge_sentences(sentences: Mapping[str, Iterable[tuple[str, str]]]) -> Iterator[str]:
    """Merge the (subject, predicate) pairs of each title. A predicate that all other rows share needs no titles."""
    by_subject: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for title, pairs in sentences.items():
        for subject, predicate in pairs:
            by_subject[subject][predicate].append(title)
    for subject, titles in by_subject.items():
        predicates = sorted(titles, key=lambda predicate: -len(titles[predicate]))
        parts = [f"{predicate} for {_join_with_and(titles[predicate])}" for predicate in predicates]
        if sum(map(len, titles.values())) == len(sentences) < 2 * len(titles[predicates[0]]):
            parts[0] = predicates[0]
        yield f"{subject} {'; '.join(parts)}."


def _describe_model(model: ComparedModel, directories: Sequence[Path]) -> Iterator[tuple[str, str]]:
    """Yield the subject and the predicate of each sentence."""
    debug, settings = read_debug_info(directories[0]), read_run_metadata(directories[0]).settings
    if plans := read_model_sources(directories[0].parent).get("plans"):
        spacing, patch = format_shape(plans["spacing"]), format_shape(plans["patch_size"])
        yield "Training used", f"patches of {patch} voxels of {spacing} mm in batches of {plans['batch_size']}"
    if (
        model.cost
        and model.cost.steps
        and (optimizer := settings.get("optimizer") or debug.optimizer.partition(" ")[0])
    ):
        learning_rate = settings.get("learning_rate") or debug.initial_lr
        yield "It took", f"{model.cost.steps:,} steps of {optimizer} at a base learning rate of {learning_rate}"
    seeds = {split_suffixes(ModelName.parse(directory.parent.name).trainer).seed for directory in directories}
    seed_list = _join_with_and(map(str, sorted(seed for seed in seeds if seed is not None)))
    runs = f"{len(model.runs)} runs" if len(model.runs) > 1 else "one run"
    yield "Each fold had", f"{runs} with " + (f"seed {seed_list}" if seed_list else "a random seed")
    if axes := debug.inference_allowed_mirroring_axes:
        yield "Mirroring in prediction was", "off" if axes == "None" else "on"
    if model.cost and model.cost.device:
        yield "The hardware was", model.cost.device.replace("cpu", "a CPU")
    if versions := _describe_versions(directories):
        yield "The software was", versions


def _describe_versions(directories: Sequence[Path]) -> str:
    records = [read_run_metadata(directory).versions for directory in directories]
    records += [record.facts.versions for record in map(read_fold_record, directories) if record]
    records += [{"torch": read_debug_info(directory).torch_version} for directory in directories]
    versions = {name: {r[name].partition("+")[0] for r in records if r.get(name)} for name in _PACKAGE_TITLES}
    return _join_with_and(f"{_PACKAGE_TITLES[n]} {'/'.join(sorted(versions[n]))}" for n in versions if versions[n])


def _join_with_and(items: Iterable[str]) -> str:
    *first, last = list(items) or [""]
    return f"{', '.join(first)} and {last}" if first else last
