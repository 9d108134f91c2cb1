"""Each GPU operator and each of its kernels against float64. Without a GPU, Triton's interpreter runs the kernels."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.memory_format import get_channels_last_format
from nnunet_ext.acceleration.ops.cuda import convolution, norm, space_to_depth, texture
from nnunet_ext.acceleration.ops.cuda.convolution import Geometry
from nnunet_ext.acceleration.overrides import get_forward
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.acceleration.verdict import AIR
from nnunet_ext.architectures import NetworkSpec
from nnunet_ext.architectures.tgunet import TextureEnhancement
from tests.acceleration.helpers import DEVICE, get_relative_error, requires_cuda
from tests.architectures.contract import perturb_parameters

triton_convolution = pytest.importorskip("nnunet_ext.acceleration.ops.triton.convolution")
triton_weight_gradient = pytest.importorskip("nnunet_ext.acceleration.ops.triton.weight_gradient")

# The interpreter has no bfloat16 arithmetic.
HALF_DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=requires_cuda)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# input (batch, z, y, x, channel), weight (output, z, y, x, input), geometry
CONVOLUTIONS = {
    "3x3x3": ((2, 3, 3, 4, 32), (32, 3, 3, 3, 32), Geometry(padding=(1, 1, 1))),
    "odd size, one sample": ((1, 2, 5, 3, 64), (32, 3, 3, 3, 64), Geometry(padding=(1, 1, 1))),
    "flat kernel": ((1, 2, 9, 16, 32), (64, 1, 3, 3, 32), Geometry(padding=(0, 1, 1))),
    "one input channel": ((2, 3, 3, 16, 1), (8, 3, 3, 3, 1), Geometry(padding=(1, 1, 1))),
    "dilated": ((1, 3, 3, 4, 32), (32, 3, 3, 3, 32), Geometry(padding=(2, 2, 2), dilation=(2, 2, 2))),
    "strided": ((1, 3, 5, 6, 8), (8, 3, 3, 3, 8), Geometry((1, 2, 2), (1, 1, 1))),
    "grouped 2x2x2": ((2, 3, 3, 4, 128), (256, 2, 2, 2, 64), Geometry(groups=2)),
    "grouped 3x3x3": ((1, 2, 2, 3, 64), (128, 3, 3, 3, 32), Geometry(padding=(1, 1, 1), groups=2)),
}


@pytest.fixture(autouse=True)
def _exact_small_kernels(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(triton_convolution, "MIN_VOXEL_COUNT", 0)


def compute_with_gradients(function, inputs, parameters=()):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, [*inputs, *parameters], gradient)], gradient


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution_kernels_match_float64(case, dtype):
    *shapes, geometry = CONVOLUTIONS[case]
    x, weight = (torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)

    def convolve(*tensors):
        return functional.conv3d(*(tensor.movedim(-1, 1) for tensor in tensors), None, *geometry).movedim(1, -1)

    expected, gradient = compute_with_gradients(convolve, [x.double(), weight.double()])
    gradient = gradient.to(dtype).contiguous()
    candidates = [
        convolution.list_convolution_kernels(x, weight, geometry),
        convolution.list_input_gradient_kernels(gradient, x, weight, geometry),
        convolution.list_weight_gradient_kernels(gradient, x, weight, geometry),
    ]
    for kernels, reference in zip(candidates, expected, strict=True):
        assert any(name.startswith("triton") for name in kernels) == (x.shape[-1] >= 32)
        errors = {name: get_relative_error(kernel(), reference) for name, kernel in kernels.items()}
        assert all(error < TOLERANCES[dtype] for error in errors.values()), errors


@pytest.mark.parametrize("block", [(4, 4, 4), (1, 8, 8)])
@pytest.mark.parametrize("has_triton", [False, True])
def test_pack_blocks_moves_each_voxel_to_its_block(block, has_triton, monkeypatch):
    monkeypatch.setattr(space_to_depth, "is_triton_available", lambda device: has_triton)
    volume, offset = torch.randn(2, 3, 5, 7, 3, device=DEVICE), [length // 2 for length in block]
    grid = [-(-(n + start) // length) for n, start, length in zip((3, 5, 7), offset, block, strict=True)]
    expected = torch.zeros(2, *grid, 3, *block, device=DEVICE)
    for position in torch.ones(3, 5, 7).nonzero().tolist():
        indices = [divmod(p + start, length) for p, start, length in zip(position, offset, block, strict=True)]
        expected[(slice(None), *(i[0] for i in indices), slice(None), *(i[1] for i in indices))] = volume[:, *position]
    blocks = expected.flatten(-3)
    assert torch.equal(space_to_depth.pack_blocks(volume, block, offset, grid), blocks)
    assert torch.equal(space_to_depth.unpack_blocks(blocks, block, offset, (3, 5, 7)), volume)


def assert_module_matches_float64(module, x, dtype, channels_last=True, tolerance_factor=1):
    module, x = perturb_parameters(module).to(DEVICE), x.to(DEVICE, dtype)
    reference = copy.deepcopy(module).double()
    expected = compute_with_gradients(reference, [x.double()], list(reference.parameters()))[0]
    accelerate_network(nn.ModuleList([module]), AccelerationConfig(torch.device("cuda"), dtype))
    assert get_forward(module) is not type(module).forward
    x = x.contiguous(memory_format=get_channels_last_format(x.ndim)) if channels_last else x

    def run_module(inputs):
        with torch.autocast(DEVICE.type, torch.float16 if dtype == torch.float32 else dtype, dtype != torch.float32):
            return module(inputs)

    actual = compute_with_gradients(run_module, [x], list(module.parameters()))[0]
    scale = max(tensor.norm() for tensor in expected[2:]) if expected[2:] else 0
    for name, a, e in zip(["output", "input", *dict(module.named_parameters())], actual, expected, strict=True):
        limit = (
            tolerance_factor * TOLERANCES[dtype] * max(e.norm(), scale / 100 if name not in ("output", "input") else 0)
        )
        assert (a - e).norm() <= limit, name


def create_group(dims, activation, *, width=12, affine=True, **options):
    layers = [getattr(nn, f"Conv{dims}d")(3, width, 3, padding=1, **options)]
    return nn.Sequential(*layers, getattr(nn, f"InstanceNorm{dims}d")(width, affine=affine), *activation)


MODULES = {
    "leaky relu": (partial(create_group, 3, [nn.LeakyReLU(0.1, inplace=True)], width=40), (2, 3, 5, 7, 9)),
    "relu, 2D, several chunks": (partial(create_group, 2, [nn.ReLU()], width=32), (1, 3, 19, 23)),
    "mish, strided": (partial(create_group, 3, [nn.Mish()], stride=(1, 2, 2)), (2, 3, 3, 9, 8)),
    "no activation, no affine": (partial(create_group, 2, [], affine=False, width=5), (3, 3, 6, 7)),
    "other activation": (partial(create_group, 2, [nn.SiLU()], bias=False), (1, 3, 6, 8)),
    "in-place on the output": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.SiLU(True), nn.InstanceNorm2d(8), nn.SiLU(True)
        ),
        (1, 3, 6, 8),
    ),
    "pointwise head": (partial(nn.Conv3d, 12, 3, 1), (2, 12, 3, 4, 5)),
    "strided pointwise": (partial(nn.Conv2d, 1, 16, 1, 2, bias=False), (2, 1, 7, 6)),
    "depthwise": (partial(nn.Conv3d, 48, 48, 3, padding=1, groups=48), (1, 48, 3, 4, 5)),
    "unaligned channels": (partial(nn.Conv2d, 33, 8, 3, padding=1), (1, 33, 5, 6)),
    "transposed": (partial(nn.ConvTranspose3d, 8, 6, (1, 2, 2), (1, 2, 2)), (2, 8, 3, 4, 5)),
    "transposed, 2D": (partial(nn.ConvTranspose2d, 8, 6, 2, 2, bias=False), (1, 8, 3, 5)),
}


@pytest.mark.parametrize(("dtype", "channels_last"), [(torch.float32, False), (torch.float16, True)])
@pytest.mark.parametrize("name", MODULES)
def test_layers_match_float64(name, dtype, channels_last):
    create_module, shape = MODULES[name]
    # Rounding flips the sign of a few inputs of a ReLU, each of which changes its gradient entirely.
    factor = 20 if "relu" in name and dtype != torch.float32 else 1
    assert_module_matches_float64(create_module(), torch.randn(shape), dtype, channels_last, factor)


@pytest.mark.parametrize("norm_type", ["InstanceNorm", "BatchNorm"])
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ((3, 3, 3), (2, 2, 5, 6, 9)),
        ((3, 3, 3), (1, 2, 4, 8, 4)),
        ((1, 3, 3), (1, 2, 2, 9, 8)),
        ((3, 3), (2, 3, 11, 17)),
    ],
)
def test_texture_matches_float64(kernel, shape, norm_type):
    create_norm = partial(getattr(nn, f"{norm_type}{len(kernel)}d"), affine=True)
    module = TextureEnhancement(
        NetworkSpec(1, 2, [shape[1]], [kernel], [[1] * len(kernel)], create_norm), 0, dense=False
    )
    assert_module_matches_float64(module, torch.randn(shape), torch.float32, tolerance_factor=5)
    assert get_forward(module) is (texture.run_fused_texture if norm_type == "InstanceNorm" else texture.run_texture)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES])
@pytest.mark.parametrize("outlier_index", [None, 0, 1000])
def test_norm_keeps_variance_of_constant_tile(outlier_index, dtype):
    x = torch.full((1, 2048, 8), 30 * AIR, device=DEVICE, dtype=dtype)
    if outlier_index is not None:
        x[:, outlier_index] += 1
    weight, bias = torch.rand(2, 8, device=DEVICE)
    expected = functional.instance_norm(x.double().mT, weight=weight.double(), bias=bias.double()).mT
    assert get_relative_error(norm.normalize_and_activate(x, weight, bias, 1e-5, 1.0, False)[0], expected) < max(
        1e-3, TOLERANCES[dtype]
    )


def test_norm_maps_single_voxel_to_bias():
    x, (weight, bias) = torch.randn(2, 1, 8, device=DEVICE), torch.rand(2, 8, device=DEVICE)
    torch.testing.assert_close(norm.normalize_and_activate(x, weight, bias, 1e-5, 0.0, False)[0], bias.expand_as(x))


def test_operators_pass_opcheck():
    def create(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    scorer, block = [create(4, 2), create(4), create(4), create(4), create(8, 4), create(8)], [4, 4, 4]
    pairs = [create(1, 1, 1, 2, 2, 2, 64) for _ in range(2)]
    for operator, arguments in {
        convolution.convolve_volume: (create(1, 3, 4, 4, 2), create(4, 3, 3, 3, 2), [1, 1, 1], [1, 1, 1], [1, 1, 1], 1),
        norm.normalize_and_activate: (create(2, 9, 4), create(4), create(4), 1e-5, 0.01, False),
        space_to_depth.pack_blocks: (create(1, 2, 3, 5, 2), block, [2, 2, 2], [1, 2, 2]),
        space_to_depth.unpack_blocks: (create(1, 1, 1, 2, 2, 64), block, [0, 0, 0], [3, 4, 7]),
        space_to_depth.expand_kernels: (create(2, 2, 3, 3, 3), block),
        texture.mix_branches: (*pairs, create(2, 2, 4), scorer, 1e-5, 1e-5, block, [3, 4, 7]),
    }.items():
        checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static"]
        assert set(torch.library.opcheck(operator, arguments, test_utils=checks).values()) == {"SUCCESS"}


@requires_cuda
def test_kernels_index_beyond_32_bits():
    """The last of 33 equal samples starts at element 2^31, and must give the results of a batch of one."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of free GPU memory")
    sample = torch.randn(1, 128, 128, 128, 32, device=DEVICE, dtype=torch.bfloat16)
    x, weight = sample.repeat(33, 1, 1, 1, 1), torch.randn(32, 3, 3, 3, 32).to(sample)
    geometry, affine = Geometry(padding=(1, 1, 1)), torch.rand(2, 32, device=DEVICE)
    expected = convolution.convolve_volume(sample, weight, *geometry)
    for kernel in triton_convolution.find_convolution_kernels(x, weight, geometry).values():
        assert get_relative_error(kernel(x, weight, geometry)[-1:], expected) < 0.01
    expected = 33 * convolution.compute_convolution_gradient(sample, sample, weight, *geometry, True)
    for kernel in triton_weight_gradient.find_gradient_kernels(x, weight, geometry).values():
        assert get_relative_error(kernel(x, x, weight, geometry), expected) < 0.02

    def normalize(inputs):
        output, statistics = norm.normalize_and_activate(inputs, *affine, 1e-5, 0.01, False)
        return torch.cat(
            [output[-1:], norm.compute_norm_gradients(inputs, *affine, statistics, output, 0.5, False)[0][-1:]]
        )

    assert get_relative_error(normalize(x), normalize(sample)) < 0.01
    layout = ([4, 4, 4], [0, 0, 0])
    assert torch.equal(
        space_to_depth.unpack_blocks(space_to_depth.pack_blocks(x, *layout, [32] * 3), *layout, [128] * 3), x
    )
    module = TextureEnhancement(NetworkSpec.default(3, 1, 2), 0, dense=False).to(DEVICE)
    accelerate_network(nn.ModuleList([module]), AccelerationConfig(DEVICE, torch.bfloat16))

    def run_texture(inputs):
        inputs = inputs.movedim(-1, 1).requires_grad_()
        output = module(inputs)
        return torch.cat([output[-1:], torch.autograd.grad(output, inputs, inputs)[0][-1:]])

    x = x[:17].clone()  # A pair of branches has twice the elements.
    assert get_relative_error(run_texture(x), run_texture(sample)) < 0.02
