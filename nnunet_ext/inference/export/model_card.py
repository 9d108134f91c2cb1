"""A page that tells the recipient of a model its inputs, its outputs and its validation scores."""

import re
from collections.abc import Iterable, Sequence

from nnunet_ext import __version__
from nnunet_ext.formats.fold_record import ALL_FOLD
from nnunet_ext.formats.plans import get_intensity_properties
from nnunet_ext.inference.export.requirements import ExportRequirements
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.model.training_metadata import SIZE_UNITS, merge_size_ranges


def render_model_card(model: Model, requirements: ExportRequirements) -> str:
    """Return the card as Markdown. It names no case and no path."""
    sections = {
        "Input": _describe_input(model),
        "Labels": _describe_labels(model),
        "Training": _describe_training(model),
        "Validation": _describe_validation(model),
        "Running it": [_escape_text(requirements.description)],
    }
    lines = [f"# {_escape_text(model.plans.dataset_name)}: {_escape_text(model.name)}", ""]
    lines += [f"An nnU-Net v2 model, exported by nnunet-ext {__version__}. It is for research, not for patient care."]
    for heading, content in sections.items():
        lines += ["", f"## {heading}", "", *content]
    return "\n".join([*lines, ""])


def _describe_input(model: Model) -> list[str]:
    configuration, statistics = model.configuration, get_intensity_properties(model.plans.plans)
    format_range = "{percentile_00_5:.4g} to {percentile_99_5:.4g}".format_map
    rows = [
        [f"{index:04d}", name, configuration.normalization_schemes[index], format_range(statistics[str(index)])]
        for index, name in enumerate(model.dataset.channels)
    ]
    if model.reorients:
        orientation = "any, since its reader reorients scans to RAS"
    else:
        codes = " and ".join(code for code, _ in model.orientations.most_common())
        orientation = f"trained on {codes}; nnUNetv2_predict does not reorient scans" if codes else "unknown"
    return [
        *_format_table(["Channel", "Name", "Normalization", "99% of the labeled voxels"], rows),
        "",
        f"- Spacing: {' x '.join(f'{step:.4g}' for step in configuration.spacing)} mm",
        f"- Patch: {' x '.join(map(str, configuration.patch_size))} voxels",
        f"- Orientation: {orientation}",
    ]


def _describe_labels(model: Model) -> list[str]:
    sizes = {
        name: f"{minimum:.4g} to {maximum:.4g} {unit.partition('_')[2]}"
        for unit in SIZE_UNITS
        for name, (minimum, maximum) in merge_size_ranges(model.facts.values(), unit).items()
    }
    structures = model.dataset.labels.structures
    rows = [[name, ", ".join(map(str, values)), sizes.get(name, "not recorded")] for name, values in structures.items()]
    return _format_table(["Label", "Values", "Size in the training cases"], rows)


def _describe_training(model: Model) -> list[str]:
    content = model.dataset.content
    lengths = {
        f"{metadata.steps} steps" if metadata.steps else f"{epoch_count} epochs" if epoch_count else "not recorded"
        for fold, metadata in model.facts.items()
        for epoch_count in [model.checkpoints[fold]["current_epoch"]]
    }
    postprocessing = [f"largest component of {labels}" for labels in model.largest_only]
    entries = {
        "Trainer": model.trainer_name,
        "Plans": f"{model.plans.plans_name}, {model.configuration_name}",
        "First stage": model.configuration.previous_stage_name,
        "Cases in the dataset": content.get("numTraining"),
        "Folds": ", ".join(model.checkpoints),
        "Length": ", ".join(sorted(lengths)),
        "Mirrored axes": ", ".join(map(str, model.mirror_axes)) or "none",
        "Post-processing": "; ".join(postprocessing) or "none",
        "License of the data": content.get("licence") or content.get("license"),
        "Citation": content.get("citation") or content.get("reference"),
    }
    return [f"- {key}: {_escape_text(value)}" for key, value in entries.items() if value]


def _describe_validation(model: Model) -> list[str]:
    columns = {
        f"Fold {fold} ({each.validation_cases} cases)" if each.validation_cases else "Cross-validation": each.dice
        for fold, each in model.facts.items()
        if each.dice is not None
    }
    if not columns:
        return ["No validation of these weights was found."]
    rows = [
        [name, *(f"{dice[name]:.3f}" if name in dice else "absent" for dice in columns.values())]
        for name in model.dataset.labels.structures
    ]
    summary = "Mean Dice in nnU-Net's validation, before post-processing. Scans from elsewhere may score lower."
    if ALL_FOLD in model.facts and model.facts[ALL_FOLD].dice is not None:
        summary += " Fold all was scored on its own training cases."
    return [summary, "", *_format_table(["Label", *columns], rows)]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(_escape_text, row))} |" for row in (header, *rows))
    return [head, "|---" * len(header) + "|", *body]


def _escape_text(value: object) -> str:
    """Return one line without anything that Markdown would read as a link, a tag or the end of a cell."""
    return re.sub(r"[\\`*<>|\[\]&]|(?<!\w)_", r"\\\g<0>", " ".join(str(value).split()))
