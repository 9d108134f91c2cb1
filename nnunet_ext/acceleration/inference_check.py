"""The check of the accelerated path before inference on a GPU.

It runs in the calling process, since a new one would take longer to import torch than a scan takes to segment.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.verdict import (
    Verdict,
    compute_errors,
    create_test_input,
    find_mismatch,
    get_cached_verdict,
)

logger = logging.getLogger(__name__)

RunNetwork = Callable[[AccelerationConfig, Tensor], Tensor | list[Tensor]]


def verify_inference(network: nn.Module, config: AccelerationConfig, shape: Sequence[int], run: RunNetwork) -> Verdict:
    """Return the cached verdict for tiles of ``shape[1:]``. ``run(config, x)`` computes ``network`` under a config."""

    def check_logits() -> Verdict:
        try:
            mismatch = find_logit_mismatch(config, create_test_input(shape, config.device), run)
        except torch.OutOfMemoryError:
            raise  # The caller retries with a smaller batch.
        except Exception as error:  # Triton and cuDNN raise many types.
            return Verdict(False, f"the check raised {error!r:.200}", is_final=False)
        return Verdict(mismatch is None, mismatch or "the accelerated path is correct")

    verdict = get_cached_verdict(network, config, shape[1:], check_logits)
    if not verdict.accelerate:
        logger.warning(verdict.describe())
    return verdict


def find_logit_mismatch(config: AccelerationConfig, x: Tensor, run: RunNetwork) -> str | None:
    """Run all of ``x`` under ``config``, and compare its last sample, which has the largest indices, with float32."""

    def compute_logits(candidate: AccelerationConfig, inputs: Tensor) -> dict[str, Tensor]:
        outputs = run(candidate, inputs)
        return {"the output": (outputs if isinstance(outputs, Tensor) else outputs[0])[-1:].clone()}

    actual, reference = compute_logits(config, x), replace(config, accelerate=False)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        expected = compute_logits(replace(reference, dtype=torch.float32), x[-1:])
        is_exact = config.dtype == torch.float32
        reference_logits = expected if is_exact else compute_logits(reference, x[-1:])
    return find_mismatch(compute_errors(actual, expected), compute_errors(reference_logits, expected))
