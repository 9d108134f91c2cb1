"""Capture and replay of a function as a CUDA graph, which removes the host's cost of launching its kernels."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

logger = logging.getLogger(__name__)


class _Capture(NamedTuple):
    signature: Hashable
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaGraphFunction:
    """Calls ``function`` on nested CUDA tensors, eagerly ``warmup_count`` times for each shape and then as a graph.

    The function must not synchronize with the host, and must keep its state in tensors that it updates in place. A
    replay overwrites the outputs of the previous call. Only the graph of the latest shape is kept.
    """

    def __init__(self, function: Callable[..., Any], warmup_count: int = 3) -> None:
        self.function, self.warmup_count = function, warmup_count
        self._call_counts: Counter[Hashable] = Counter()
        self._capture: _Capture | None = None
        self._has_failed = False
        self._stream: torch.cuda.Stream | None = None

    @property
    def is_captured(self) -> bool:
        return self._capture is not None

    def __call__(self, *arguments: Any) -> Any:
        if self._has_failed:
            return self.function(*arguments)
        tensors, structure = tree_flatten(arguments)
        signature = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if self._capture is None or self._capture.signature != signature:
            self._capture = None
            self._call_counts[signature] += 1
            if self._call_counts[signature] <= self.warmup_count:
                return self._run_on_side_stream(lambda: self.function(*arguments))
            inputs, graph = [tensor.clone() for tensor in tensors], torch.cuda.CUDAGraph()
            try:
                # The data loader's thread pins memory meanwhile, which a global capture would forbid.
                with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                    outputs = self.function(*tree_unflatten(inputs, structure))
            except RuntimeError as error:
                logger.warning("CUDA graph capture failed, so steps run eagerly: %s", str(error).partition("\n")[0])
                self._has_failed = True
                return self.function(*arguments)
            self._capture = _Capture(signature, graph, inputs, outputs)
        for static_input, tensor in zip(self._capture.inputs, tensors, strict=True):
            static_input.copy_(tensor)
        self._capture.graph.replay()
        return self._capture.outputs

    def _run_on_side_stream(self, function: Callable[[], Any]) -> Any:
        """Autograd ties a parameter's gradient to the stream of its first use, and the default one is not captured."""
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs
