"""The one mechanism that replaces a module's ``forward``, and undoes that."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]  # called as forward(module, *inputs)


class _ForwardOverride:
    """Unlike a closure, this follows its module through ``copy.deepcopy`` and ``pickle``."""

    def __init__(self, module: nn.Module, function: Forward) -> None:
        self.module, self.function = module, function

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self.function(self.module, *inputs, **keywords)


def override_forward(module: nn.Module, function: Forward) -> None:
    """Make ``module(*inputs)`` call ``function(module, *inputs)``."""
    module.forward = _ForwardOverride(module, function)


def wrap_forward(module: nn.Module, wrapper: Forward) -> None:
    """Make ``module(*inputs)`` call ``wrapper(inner, module, *inputs)``, with the current forward as ``inner``."""
    override_forward(module, partial(wrapper, get_forward(module)))


def get_forward(module: nn.Module) -> Forward:
    override = vars(module).get("forward")
    return override.function if isinstance(override, _ForwardOverride) else type(module).forward


def has_foreign_forward(module: nn.Module) -> bool:
    """Return whether other code has assigned a ``forward`` to this instance, which must then stay."""
    return not isinstance(vars(module).get("forward"), _ForwardOverride | None)


def has_hooks(module: nn.Module) -> bool:
    """Return whether ``module`` has hooks, which would not run if it were fused with another layer."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def remove_override(module: nn.Module) -> None:
    if isinstance(vars(module).get("forward"), _ForwardOverride):
        del module.forward
