"""Muon (Jordan et al. 2024) for a segmentation network: orthogonalized updates for hidden layers, AdamW for the rest.

``torch.optim.Muon`` accepts only matrices, and always multiplies in bfloat16, which most CPUs can only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

# Five iterations of x <- a x + b x^3 + c x^5 map each singular value from (0.002, 1] to between 0.68 and 1.2.
_A, _B, _C, _ITERATION_COUNT = 3.4445, -4.7750, 2.0315, 5
_ADAM_UPDATE_RMS = 0.2  # Muon's update is scaled to AdamW's root mean square, so one learning rate serves both.


class Muon(torch.optim.Optimizer):
    """Updates all of ``network``'s parameters at one learning rate, with decoupled weight decay.

    Args:
        network: Any network. ``find_hidden_weights`` selects the layers with orthogonalized updates.
        input_channels: The number of input channels, which identifies the first layers.
        lr: The learning rate.
        momentum: The hidden layers' Nesterov momentum, and AdamW's first beta.
        weight_decay: The fraction of a weight that is removed per step, at a learning rate of 1.
        fused: Whether to use torch's fused kernels. Like torch's fused optimizers, it then accepts a tensor as a
            group's ``"lr"``, and skips a step on the device if the attribute ``found_inf`` is a tensor of 1.
    """

    def __init__(
        self,
        network: nn.Module,
        input_channels: int,
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        fused: bool = False,
    ) -> None:
        hidden = find_hidden_weights(network, input_channels)
        others = [parameter for parameter in network.parameters() if all(parameter is not weight for weight in hidden)]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "fused": fused}
        super().__init__([{"params": hidden}, {"params": others}], defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for update, group in zip((self._update_hidden, self._update_others), self.param_groups, strict=True):
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                options = {"fused": group["fused"], "found_inf": getattr(self, "found_inf", None), "maximize": False}
                update(parameters, group, options)

    def _update_hidden(self, weights: list[Any], group: dict[str, Any], options: dict[str, Any]) -> None:
        """Both elementwise stages are SGD steps, so torch's kernel runs them, and skips them on ``found_inf``."""
        momentum, options = group["momentum"], options | {"dampening": 0}
        updates = [torch.empty_like(weight) for weight in weights]
        torch._foreach_zero_(updates)
        gradients = list(torch._foreach_mul([weight.grad for weight in weights], 1 - momentum))
        velocities = self._get_state(weights, "velocity")
        sgd(updates, gradients, velocities, lr=-1, momentum=momentum, nesterov=momentum > 0, weight_decay=0, **options)
        matrices = [_view_as_matrix(update) for update in updates]
        torch._foreach_copy_(matrices, orthogonalize_matrices(matrices))
        torch._foreach_mul_(updates, [_ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape)) for matrix in matrices])
        options |= {"lr": group["lr"], "weight_decay": group["weight_decay"]}
        sgd(weights, updates, [None] * len(weights), momentum=0, nesterov=False, **options)

    def _update_others(self, parameters: list[Any], group: dict[str, Any], options: dict[str, Any]) -> None:
        gradients = [parameter.grad for parameter in parameters]
        means, squares, steps = (self._get_state(parameters, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        options |= {"lr": group["lr"], "weight_decay": group["weight_decay"], "amsgrad": False}
        adamw(
            parameters, gradients, means, squares, [], steps, beta1=group["momentum"], beta2=0.98, eps=1e-8, **options
        )

    def _get_state(self, parameters: list[Tensor], name: str) -> list[Any]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(()) if name == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


def find_hidden_weights(network: nn.Module, input_channels: int) -> list[nn.Parameter]:
    """Return the weights that map hidden channels to hidden channels.

    That excludes the input layers, the heads, and depthwise convolutions, whose filters are independent.
    """
    weights = []
    for name, layer in network.named_modules():
        if isinstance(layer, nn.modules.conv._ConvNd | nn.Linear) and "seg_layers" not in name.split("."):
            is_input_layer = getattr(layer, "in_channels", None) == input_channels
            if isinstance(layer.weight, nn.Parameter) and min(layer.weight.shape[:2]) > 1 and not is_input_layer:
                weights.append(layer.weight)
    return list(dict.fromkeys(weights))


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return each matrix with its singular values brought near 1 by Newton-Schulz iterations.

    A flattened convolution has many more columns than rows. Each iteration multiplies X from the left by a polynomial
    in the small Gram matrix X X^T, so the iterations run on that alone, batched over all matrices of one rank.
    """
    indices_by_rank = defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_rank[min(matrix.shape)].append(index)
    results = list(matrices)
    for rank, indices in indices_by_rank.items():
        wide = [matrices[index] if len(matrices[index]) == rank else matrices[index].T for index in indices]
        factors = _compute_left_factors(torch.stack([matrix @ matrix.T for matrix in wide]))
        for index, factor in zip(indices, factors, strict=True):
            results[index] = factor @ matrices[index] if len(matrices[index]) == rank else matrices[index] @ factor.T
    return results


def _compute_left_factors(grams: Tensor) -> Tensor:
    """For X X^T of shape (layer, rank, rank), return the F for which F X is the result of all iterations."""
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-30)
    identity = torch.eye(grams.shape[1], device=grams.device)
    grams, factors, constant_term = grams / squared_norms, identity * squared_norms.rsqrt(), _A * identity
    for iteration in range(_ITERATION_COUNT):
        polynomial = torch.baddbmm(constant_term.add(grams, alpha=_B), grams, grams, alpha=_C)
        factors = polynomial @ factors
        if iteration < _ITERATION_COUNT - 1:
            grams = polynomial @ grams @ polynomial
    return factors


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Return a view (first axis, other axes). The columns are in memory order, which orthogonalization ignores."""
    return weight.permute(0, *sorted(range(1, weight.ndim), key=weight.stride, reverse=True)).view(len(weight), -1)
