"""Communication between DDP ranks and with the GPU. Without a process group, the process is rank 0 of 1."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, cuda, distributed

from nnunet_ext.utils.errors import UserError


def get_rank() -> int:
    """Return the global rank."""
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks on all nodes."""
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Call ``function`` on rank 0, and return its result or raise its ``UserError`` on all ranks. Is a collective."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            outcome[0] = function()
        except UserError as error:
            outcome[1] = str(error)
    distributed.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


class DeferredTensor:
    """A copy of a tensor to the host that is queued at construction. Reading it waits for no later GPU work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read_values(self) -> Any:
        """Return the values as ``Tensor.tolist`` does."""
        if self._event is not None:
            self._event.synchronize()
        return self._copy.tolist()
