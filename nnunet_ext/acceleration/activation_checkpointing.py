"""Training in less memory: a block saves only its input, and runs again in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnunet_ext.acceleration.overrides import Forward, wrap_forward


def apply_activation_checkpointing(network: nn.Module) -> int:
    """Checkpoint every block of ``network`` in place, and return the number of blocks.

    A block is a member of a ``ModuleList``, or of a container named ``stages``, that contains layers. The encoders of
    dynamic-network-architectures keep their stages in a ``Sequential``.
    """
    blocks = set(_find_blocks(network))  # A decoder may refer to its encoder, so a block can occur twice.
    for block in blocks:
        wrap_forward(block, _run_checkpointed)
    return len(blocks)


def _find_blocks(module: nn.Module, name: str = "") -> Iterator[nn.Module]:
    is_container = isinstance(module, nn.ModuleList) or (name == "stages" and isinstance(module, nn.Sequential))
    for child_name, child in module.named_children():
        if is_container and not isinstance(child, nn.ModuleList) and list(child.children()):
            yield child
        else:
            yield from _find_blocks(child, child_name)


def _run_checkpointed(forward: Forward, block: nn.Module, *inputs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(block, *inputs)
    function = partial(forward, block)
    if torch.compiler.is_compiling():  # The compiler itself updates a buffer only once.
        return checkpoint(function, *inputs, use_reentrant=False)
    contexts = (nullcontext(), _freeze_running_statistics(block))
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=lambda: contexts)


@contextmanager
def _freeze_running_statistics(block: nn.Module) -> Iterator[None]:
    """The first pass has already added this batch to the statistics of each batch norm."""
    momenta = {m: m.momentum for m in block.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
