"""Random sequences of file operations on scans, a model and an output directory, each followed by ``predict``.

Equal content must always be reused, changed content never, and nothing that a user wrote may be lost.
"""

import functools
import gzip
import os
import random
import shutil

import numpy as np
import pytest

import nnunet_ext
from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor
from tests.imaging.builders import make_image, save_image
from tests.inference.builders import make_model, make_scan, read_table, read_voxels

SHAPE, CASES, SETTINGS = (6, 16, 16), ("a", "b"), nnunet_ext.Settings(fast=True, device="cpu")
CHECKPOINT = "fold_0/checkpoint_final.pth"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return a model with two folds, and a function for the mask of a scan's seed under one of them."""
    model = make_model(tmp_path_factory.mktemp("model"), folds=(0, 1))
    folds = [nnunet_ext.load_model(model, [fold]) for fold in (0, 1)]

    @functools.cache
    def segment_scan(seed, fold):
        mask = nnunet_ext.segment(make_image(make_scan(SHAPE, seed)), folds[fold], SETTINGS)
        return np.reshape(mask, SHAPE)

    return model, segment_scan


class Workspace:
    """The files, and a model of what they contain. An operation's name starts with ``apply_``."""

    def __init__(self, root, seed, folds):
        self.random, self.folds, self.fold, self.copy_count = random.Random(seed), folds, 0, 0
        self.paths = {name: root / name for name in ("scans", "model", "out")}
        shutil.copytree(folds, self.paths["model"], ignore=shutil.ignore_patterns("fold_1"))
        self.seeds = dict(zip(CASES, range(2), strict=True))
        self.predicted, self.edited, self.protected = {}, {}, []
        for case, seed in self.seeds.items():
            save_image(make_scan(SHAPE, seed), self.paths["scans"] / f"{case}.nii")

    def find_scan(self, case):
        return next(self.paths["scans"].glob(f"{case}.*"))

    def write_in_place(self, path, content):
        """Keep the inode and the modification time, as ``rsync --inplace --times`` does."""
        status = path.stat()
        path.write_bytes(content)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def apply_copy(self):
        name, self.copy_count = self.random.choice(list(self.paths)), self.copy_count + 1
        source, function = self.paths[name], self.random.choice([shutil.copy, shutil.copy2])
        self.paths[name] = shutil.copytree(source, source.with_name(f"{name}{self.copy_count}"), copy_function=function)
        shutil.rmtree(source)

    def apply_touch(self):
        for path in self.paths[self.random.choice(list(self.paths))].rglob("*"):
            os.utime(path, (self.random.uniform(1e9, 2e9),) * 2)

    def apply_recompress(self):
        case = self.random.choice(CASES)
        scan, mask = self.find_scan(case), self.paths["out"] / f"{case}.nii.gz"
        scan.unlink()
        array = make_scan(SHAPE, self.seeds[case]).astype(self.random.choice([np.int16, np.float32]))
        save_image(array, scan.with_name(case + self.random.choice([".nii", ".nii.gz", ".nrrd"])))
        mask.write_bytes(gzip.compress(gzip.decompress(mask.read_bytes()), self.random.randrange(10)))

    def apply_swap_scans(self):
        self.seeds = dict(zip(CASES, reversed(self.seeds.values()), strict=True))
        self.write_scans()

    def apply_edit_scan(self):
        self.seeds[self.random.choice(CASES)] = self.random.randrange(4)
        self.write_scans()

    def write_scans(self):
        for case, seed in self.seeds.items():
            path = self.find_scan(case)
            self.write_in_place(path, save_image(make_scan(SHAPE, seed), path.parents[1] / path.name).read_bytes())

    def apply_swap_weights(self):
        self.fold = 1 - self.fold
        weights = self.folds / CHECKPOINT.replace("0", str(self.fold))
        self.write_in_place(self.paths["model"] / CHECKPOINT, weights.read_bytes())

    def apply_edit_mask(self):
        case = self.random.choice(CASES)
        self.edited[case] = np.random.default_rng(self.random.randrange(2**32)).integers(0, 8, SHAPE, np.uint8) // 7
        save_image(self.edited[case], self.paths["out"] / f"{case}.nii.gz")

    def apply_edit_table(self):
        with (self.paths["out"] / "volumes.csv").open("a") as file:
            file.write("checked\n")

    def run_predict(self):
        return nnunet_ext.predict(self.paths["scans"], self.paths["out"], self.paths["model"], SETTINGS)

    def resolve_conflicts(self, stale):
        """Expect an error for each edited file that is in the way, and move that file away as the message advises."""
        out = self.paths["out"]
        if "checked" in (table := out / "volumes.csv").read_text():
            with pytest.raises(nnunet_ext.UserError, match=r"volumes\.csv would be replaced"):
                self.run_predict()
            assert table.read_text().endswith("checked\n")
            table.unlink()
        for case in sorted(stale & self.edited.keys()):
            with pytest.raises(nnunet_ext.UserError, match=f"{case}.nii.gz would be replaced"):
                self.run_predict()
            np.testing.assert_array_equal(read_voxels(out / f"{case}.nii.gz"), self.edited.pop(case))
            (out / f"{case}.nii.gz").unlink()
            del self.predicted[case]


OPERATIONS = sorted(name for name in vars(Workspace) if name.startswith("apply_"))


@pytest.mark.parametrize("seed", range(4))
def test_predict_reuses_exactly_the_unchanged_content(tmp_path, reference, seed, monkeypatch):
    folds, segment_scan = reference
    workspace, computed, predict_case = Workspace(tmp_path, seed, folds), [], EnsemblePredictor.predict_case

    def record_prediction(self, prepared, *arguments):
        computed.append(getattr(prepared.scan.name, "name", "")[:1])
        return predict_case(self, prepared, *arguments)

    monkeypatch.setattr(EnsemblePredictor, "predict_case", record_prediction)
    operations = workspace.random.sample(OPERATIONS * 2, 2 * len(OPERATIONS))
    for batch in [[], *zip(operations[::2], operations[1::2], strict=True)]:
        for name in batch:
            getattr(workspace, name)()
        current = {case: (workspace.seeds[case], workspace.fold) for case in CASES}
        stale = {case for case in CASES if workspace.predicted.get(case) != current[case]}
        if batch:
            workspace.resolve_conflicts(stale)
        workspace.protected += [
            (case, *inputs) for case, inputs in workspace.predicted.items() if inputs[0] != current[case][0]
        ]
        computed.clear()
        outcome, workspace.predicted = workspace.run_predict(), current

        assert (computed, outcome.kept, outcome.failures) == (sorted(stale), sorted(workspace.edited), {}), batch
        rows = {
            row["case"]: row for row in read_table(workspace.paths["out"] / "volumes.csv") if row["label"] == "organ"
        }
        for case in CASES:
            mask = read_voxels(outcome.masks[case])
            np.testing.assert_array_equal(mask, workspace.edited.get(case, segment_scan(*current[case])))
            assert (int(rows[case]["voxels"]), bool(rows[case]["model"])) == (
                (mask == 1).sum(),
                case not in workspace.edited,
            )
        archived = [
            (path.name[0], read_voxels(path).tobytes()) for path in workspace.paths["out"].glob("previous/*/*.gz")
        ]
        assert sorted(archived) == sorted(
            (case, segment_scan(*inputs).tobytes()) for case, *inputs in workspace.protected
        )
