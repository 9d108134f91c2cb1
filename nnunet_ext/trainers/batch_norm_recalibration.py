"""Recalibration of batch norm that follows dropout.

Dropout zeroes some activations and rescales the rest. The running statistics of training therefore overestimate the
variance in evaluation, and the layer's output there is too small.
"""

from collections.abc import Iterable

from torch import Tensor, nn


def recalibrate_batch_norm(network: nn.Module, batches: Iterable[Tensor]) -> None:
    """If ``network`` has batch norm and dropout, set the running statistics to their mean over ``batches``."""
    modules = list(network.modules())
    momenta = {module: module.momentum for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    if not momenta or not any(isinstance(module, nn.modules.dropout._DropoutNd) and module.p for module in modules):
        return
    network.eval()
    for batch_count, batch in enumerate(batches, 1):
        for norm in momenta:
            norm.train().momentum = 1 / batch_count
        network(batch)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
