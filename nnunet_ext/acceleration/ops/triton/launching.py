"""What all launchers share: compiler options and the limits of the GPU."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, warp_count: int = 4, stage_count: int = 3
) -> None:
    """Launch with fused multiply-adds, which newer releases of Triton use only on request."""
    kernel[grid](*arguments, num_warps=warp_count, num_stages=stage_count, enable_fp_fusion=True)


def get_device_properties(x: Tensor) -> Any:
    """Return the properties of the GPU of ``x``, or those of a small GPU for Triton's interpreter."""
    if x.is_cuda:
        return torch.cuda.get_device_properties(x.device)
    return SimpleNamespace(multi_processor_count=16, shared_memory_per_block_optin=99 * 1024)


def limit_stage_count(x: Tensor, stage_count: int, element_count: int) -> int:
    """Return how many pipeline stages, each with ``element_count`` elements like those of ``x``, fit shared memory."""
    return min(stage_count, get_device_properties(x).shared_memory_per_block_optin // (element_count * x.itemsize))
