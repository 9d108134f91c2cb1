"""The runtimes that compute the outputs for a batch of tiles: OpenVINO on x86 CPUs, and torch on any device."""

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.patching import accelerate_network, decompose_instance_norm
from nnunet_ext.inference.backends.network_builder import FoldEnsemble
from nnunet_ext.utils.global_state import override_mapping_item

CPU = torch.device("cpu")
MAX_BATCH_SIZE = 16
MAX_BATCH_BYTES = 4 * 2**30  # A larger batch keeps a GPU no busier.
_CPU_BATCH_VOXELS = 2**16  # Such a batch stays in the cache.
_BYTES_PER_CHANNEL = 12  # For each voxel: about six half-precision maps of the first stage, or three float32 outputs.
_MIN_WIDTH = 16
_MAX_OPENVINO_OUTPUTS = 64  # channels of all folds together


class TileShape(NamedTuple):
    channel_count: int
    class_count: int
    patch_size: Sequence[int]


class Backend:
    """Maps tiles (batch, channel, *patch) to each fold's float32 outputs. The next call may overwrite those.

    Attributes:
        head: The output layer, if it is detached so that the outputs are its input features.
        output_count: The number of tensors that a call yields.
    """

    def __init__(self, ensemble: FoldEnsemble, shape: TileShape, config: AccelerationConfig) -> None:
        self.ensemble, self.shape, self.config = ensemble, shape, config
        self.head = _detach_head(ensemble)
        self.output_count = len(ensemble.folds)
        widths = (layer.out_channels for layer in ensemble.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
        self._first_width = max(next(widths, 0), _MIN_WIDTH)
        self._output_width = self._first_width if self.head else shape.class_count

    def __call__(self, tiles: Tensor) -> Iterator[Tensor]:
        raise NotImplementedError

    def select_batch_size(self) -> int:
        """Return a power of two. On CUDA, the batch takes at most half of the memory that is free now."""
        device, voxel_count = self.config.device, math.prod(self.shape.patch_size)
        if device.type == "cuda":
            cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            budget = min((torch.cuda.mem_get_info(device)[0] + cached_bytes) // 2, MAX_BATCH_BYTES)
            tile_count = budget // (voxel_count * (self._first_width + self._output_width) * _BYTES_PER_CHANNEL)
        else:
            tile_count = (_CPU_BATCH_VOXELS if device == CPU else 2**21) // voxel_count
        return min(2 ** (max(tile_count, 1).bit_length() - 1), MAX_BATCH_SIZE)


class TorchBackend(Backend):
    def __init__(self, ensemble: FoldEnsemble, shape: TileShape, config: AccelerationConfig) -> None:
        super().__init__(ensemble, shape, config)
        for fold in ensemble.to(config.device).folds:
            accelerate_network(fold, config)

    def __call__(self, tiles: Tensor) -> Iterator[Tensor]:
        tiles = tiles.to(self.config.device)
        return (fold(tiles) for fold in self.ensemble.folds)


class OpenVinoBackend(Backend):
    """Runs all folds in one graph of a fixed shape, so that they share the memory for their activations."""

    def __init__(self, ensemble: FoldEnsemble, shape: TileShape, config: AccelerationConfig) -> None:
        # Imported without that package, OpenVINO uses a stub for it, and never sends usage data.
        with override_mapping_item(sys.modules, "openvino_telemetry", None):
            import openvino

        super().__init__(ensemble, shape, config)
        self._input = torch.zeros(self.select_batch_size(), shape.channel_count, *shape.patch_size)
        is_bfloat16 = config.dtype == torch.bfloat16
        if not is_bfloat16:  # OpenVINO's own norm drifts on a large tile with air, by about as much as bfloat16 does.
            decompose_instance_norm(ensemble)
        network: nn.Module = _FoldOutputs(ensemble.folds)
        if self.output_count * self._output_width > _MAX_OPENVINO_OUTPUTS:
            network, self.output_count = ensemble, 1
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.export.export(network, (self._input,), strict=False)
            if any(node.target == torch.ops.aten.addcmul_.default for node in program.graph.nodes):
                program = program.run_decompositions({})  # OpenVINO has only the out-of-place operation.
            graph = openvino.convert_model(program)
        graph.reshape(list(self._input.shape))
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if is_bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # Several processes on one host would all pin the same cores.
            "SNIPPETS_MODE": "DISABLE",  # This fuser of small operations crashes on Mish.
        }
        self._request = openvino.Core().compile_model(graph, "CPU", options).create_infer_request()

    def __call__(self, tiles: Tensor) -> Iterator[Tensor]:
        self._input[: len(tiles)] = tiles
        outputs = self._request.infer(self._input.numpy(), share_inputs=True, share_outputs=True)
        return (torch.from_numpy(outputs[index])[: len(tiles)] for index in range(self.output_count))


class _FoldOutputs(nn.Module):
    def __init__(self, folds: nn.ModuleList) -> None:
        super().__init__()
        self.folds = folds

    def forward(self, image: Tensor) -> list[Tensor]:
        return [fold(image) for fold in self.folds]


class _LinearHead:
    """Applies a convolution of size 1 to features (channel, z, y, x), in float32 and on their device."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        self._weight = layer.weight.flatten(1)
        self._bias = torch.zeros(1, 1) if layer.bias is None else layer.bias[:, None]

    def __call__(self, features: Tensor) -> Tensor:
        self._weight, self._bias = self._weight.to(features.device), self._bias.to(features.device)
        return torch.addmm(self._bias, self._weight, features.flatten(1)).unflatten(1, features.shape[1:])


def _detach_head(ensemble: FoldEnsemble) -> _LinearHead | None:
    """Remove the output layer of a single U-Net whose float32 features are smaller than its float16 logits.

    Accumulating features in place of logits follows Isensee et al. 2026, arXiv:2611.27630.
    """
    network: Any = ensemble.folds[0]
    if len(ensemble.folds) > 1 or type(network).__module__ != "dynamic_network_architectures.architectures.unet":
        return None
    layer = network.decoder.seg_layers[-1]
    if 2 * layer.in_channels >= layer.out_channels:
        return None
    network.decoder.seg_layers = nn.ModuleList([nn.Identity()])
    return _LinearHead(layer)
