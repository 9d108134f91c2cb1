"""The task that predicts cases of a test set with an ensemble of folds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunet_ext.benchmark.derived_masks import find_derived_masks, replace_derived_masks
from nnunet_ext.benchmark.tasks import Task
from nnunet_ext.formats.digests import compute_checkpoint_digest, compute_image_file_digest
from nnunet_ext.inference.model.allowlist import UntrustedModelError
from nnunet_ext.inference.settings import Settings
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.utils.errors import UserError, format_truncated_list


@dataclass(frozen=True)
class PredictionTask(Task):
    """The manifest of ``predict`` decides which cases are done.

    A model that ``load_model`` rejects as untrusted runs in nnU-Net's predictor: the user has already run its code.
    """

    model_directory: Path
    folds: tuple[str, ...]
    test_name: str
    images: dict[str, list[Path]]
    mirror: bool
    npz: bool

    @property
    def target(self) -> Path:
        name = f"folds_{'_'.join(self.folds)}{'' if self.mirror else '_no_tta'}"
        return self.model_directory / "test" / self.test_name / name

    def find_masks(self) -> dict[str, Path]:
        """Return the masks that derive from the current weights and scans."""
        if not self.target.is_dir() or not all(self._find_checkpoints()):
            return {}
        from nnunet_ext.inference.model import load_model
        from nnunet_ext.inference.predict import find_current_masks

        try:
            model = load_model(self.model_directory, self.folds)
        except UntrustedModelError:
            return find_derived_masks(self.target / "upstream", self._describe_sources())
        return find_current_masks(self.images, self.target, model, self._create_settings("cpu"))

    def is_done(self) -> bool:
        return self.find_masks().keys() == self.images.keys()

    def run(self) -> None:
        from nnunet_ext.inference.model import load_model
        from nnunet_ext.inference.predict import predict

        settings = self._create_settings(self.select_device().type)
        try:
            model = load_model(self.model_directory, self.folds)
        except UntrustedModelError as error:
            print(f"Falling back to nnU-Net's predictor: {error}")
            self._predict_with_upstream()
            return
        outcome = predict(self.images, self.target, model, settings, report=False)
        if outcome.kept:
            cases = format_truncated_list(outcome.kept)
            raise UserError(f"Another program has overwritten the masks of {cases} in {self.target}. Move them.")
        if outcome.failures:
            raise UserError(" ".join(f"{case}: {reason}" for case, reason in outcome.failures.items()))

    def _create_settings(self, device: str) -> Settings:
        return Settings(mirror=self.mirror, device=device, save_probabilities=self.npz, model_postprocessing=False)

    def _find_checkpoints(self) -> list[Path | None]:
        return [find_checkpoint(self.model_directory / f"fold_{fold}") for fold in self.folds]

    def _describe_sources(self) -> dict[str, Any]:
        images = {case: list(map(compute_image_file_digest, paths)) for case, paths in self.images.items()}
        weights = [compute_checkpoint_digest(path) for path in self._find_checkpoints() if path]
        return {"weights": weights, "images": images, "probabilities": self.npz}

    def _predict_with_upstream(self) -> None:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        predictor = nnUNetPredictor(use_mirroring=self.mirror, device=self.select_device(), allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(self.model_directory), self.folds)
        with replace_derived_masks(self.target / "upstream", self._describe_sources()) as directory:
            inputs = [list(map(str, paths)) for paths in self.images.values()]
            outputs = [str(directory / case) for case in self.images]
            predictor.predict_from_files_sequential(inputs, outputs, save_probabilities=self.npz)
