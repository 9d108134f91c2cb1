import copy
import pickle

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from nnunet_ext.acceleration import config
from nnunet_ext.acceleration.activation_checkpointing import apply_activation_checkpointing
from nnunet_ext.acceleration.memory_format import get_channels_last_format
from nnunet_ext.acceleration.ops.cpu import mish
from nnunet_ext.acceleration.patching import accelerate_network, restore_network
from nnunet_ext.acceleration.verdict import AIR
from nnunet_ext.architectures import DenseBiFPN, MSFANet, TGUNet
from tests.acceleration.helpers import BFLOAT16, FLOAT32, NETWORKS, create_network
from tests.architectures.contract import create_spec, perturb_parameters


def create_upstream_network():
    torch.manual_seed(0)
    layers = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    network = PlainConvUNet(1, 3, (16, 24, 32), nn.Conv3d, 3, (1, 2, 2), 2, 3, 1, conv_bias=True, **layers)
    return network.apply(network.initialize).eval()


def create_full_size_tile(content):
    tile, tissue = torch.full((1, 1, 128, 128, 128), AIR), torch.randn(1, 1, 128, 128, 128) * 0.5
    if content == "edge":
        tile[..., 108:, 108:] = tissue[..., 108:, 108:]
    return tissue if content == "tissue" else tile


@pytest.mark.parametrize("content", ["air", "edge", "tissue"])
def test_full_size_tile_matches_reference(content):
    def create_single_stage():  # Emulated bfloat16 is too slow for more.
        torch.manual_seed(0)
        layers = [nn.Conv3d(1, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(), nn.Conv3d(8, 3, 1)]
        return nn.Sequential(*layers)

    tile, create_bfloat16_network = (
        create_full_size_tile(content),
        create_upstream_network if config.NATIVE_BFLOAT16 else create_single_stage,
    )
    for network, acceleration, tolerance in (
        (create_upstream_network(), FLOAT32, 2e-3),
        (create_bfloat16_network(), BFLOAT16, 0.04),
    ):
        with torch.inference_mode():
            expected = network(tile)
            error = (accelerate_network(network, acceleration)(tile) - expected).abs().max()
        assert 0 < error < tolerance * expected.abs().max()


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("options", [{}, {"affine": True}, {"affine": True, "track_running_stats": True}])
def test_instance_norm_gradient_matches_torch_for_one_sample(options, dims):
    torch.manual_seed(0)
    conv, instance_norm = (getattr(nn, f"{layer_type}{dims}d") for layer_type in ("Conv", "InstanceNorm"))
    reference = nn.Sequential(conv(2, 4, 3, bias=False), instance_norm(4, **options), conv(4, 2, 3))
    accelerated, x = accelerate_network(copy.deepcopy(reference), FLOAT32), torch.randn(1, 2, *[9] * dims)
    reference(x).square().sum().backward()
    accelerated(x).square().sum().backward()
    expected = reference[0].weight.grad
    assert (accelerated[0].weight.grad - expected).norm() < 0.01 * expected.norm()


def assert_layer_matches_torch(layer, x):
    """Compare the accelerated layer with torch's own: output and gradients."""
    layer, results = perturb_parameters(layer).double(), []
    for module in (layer, accelerate_network(nn.Sequential(copy.deepcopy(layer)), FLOAT32)[0]):
        leaf = x.double().contiguous(memory_format=get_channels_last_format(x.ndim)).requires_grad_()
        output = module(leaf).relu_()
        torch.manual_seed(1)
        results.append([output, *torch.autograd.grad(output, [leaf, *module.parameters()], torch.randn(output.shape))])
    torch.testing.assert_close(results[1], results[0])


@given(st.data(), st.integers(2, 3), st.sampled_from(["depthwise", "dilated", "strided"]), st.booleans())
def test_convolution_matches_torch(data, dims, layer_type, bias):
    def draw_axes(*choices):
        return data.draw(st.tuples(*[st.sampled_from(choices)] * dims))

    kernel = {"depthwise": draw_axes(1, 3, 5, 7, 9), "dilated": draw_axes(1, 3), "strided": (1,) * dims}[layer_type]
    dilation = draw_axes(1, 2, 3) if layer_type == "dilated" else (1,) * dims
    padding = [d * (k // 2) for k, d in zip(kernel, dilation, strict=True)]
    stride, groups = draw_axes(1, 2) if layer_type == "strided" else 1, 3 if layer_type == "depthwise" else 1
    layer = getattr(nn, f"Conv{dims}d")(3, 3, kernel, stride, padding, dilation, groups, bias)
    assert_layer_matches_torch(layer, torch.randn(2, 3, *draw_axes(*range(1, 12))))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", [(2, 3), (5, 4), (3, 5)])
def test_convolution_with_same_padding_matches_torch(kernel):
    assert_layer_matches_torch(nn.Conv2d(3, 3, kernel, padding="same", groups=3), torch.randn(2, 3, 3, 9))


@settings(max_examples=300)
@example([(8, 3), (31, 3)], {"dilation": 2}, 33)
@example([(12, 3), (64, 3)], {"dilation": 2}, 33)
@example([(50, 3), (61, 3)], {"groups": True}, 33)
@given(
    st.lists(st.tuples(st.integers(1, 10), st.sampled_from([1, 3, 3, 3, 5, 7, 9])), min_size=2, max_size=3),
    st.sampled_from([{}, {"stride": 2}, {"dilation": 2}, {"groups": True}]),
    st.sampled_from([1, 4, 8, 33]),
)
def test_bfloat16_weight_gradient_matches_float32_on_small_maps(axes, options, width):
    """oneDNN's own bfloat16 kernel is wrong on many of these, for one with a depth of 2 and a kernel of 3."""
    (size, kernel), dilation = zip(*axes, strict=True), options.get("dilation", 1)
    options = {"groups": width} if "groups" in options else options
    torch.manual_seed(0)
    reference = getattr(nn, f"Conv{len(size)}d")(
        width, width, kernel, padding=[k // 2 * dilation for k in kernel], **options
    )
    accelerated, x = accelerate_network(nn.Sequential(copy.deepcopy(reference)), BFLOAT16), torch.rand(2, width, *size)
    grad = torch.rand_like(reference(x))
    actual, exact = (torch.autograd.grad(m(x), next(m.parameters()), grad)[0] for m in (accelerated, reference))
    assert 0 < (actual - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("shape", [(3, 5, 4, 7), (1, 1, 6, 6), (2, 4, 3, 5, 7), (2, 6, 32, 40, 48), (1, 3, 301, 303)])
def test_instance_norm_matches_torch(shape):
    assert_layer_matches_torch(
        getattr(nn, f"InstanceNorm{len(shape) - 2}d")(shape[1], affine=True), torch.randn(shape) + 5
    )


@pytest.mark.parametrize("has_gradients", [False, True])
def test_convolution_block_maps_single_voxel_to_bias(has_gradients):
    block = nn.Sequential(nn.Conv2d(2, 3, 1), perturb_parameters(nn.InstanceNorm2d(3, affine=True)), nn.ReLU(True))
    with torch.set_grad_enabled(has_gradients):
        output = accelerate_network(block, FLOAT32)(torch.randn(2, 2, 1, 1))
    torch.testing.assert_close(output.flatten(1), block[1].bias.relu().expand(2, 3), atol=1e-4, rtol=0)


def test_strided_pointwise_gradient_with_few_channels():
    """oneDNN's own kernel crashes the process on this."""
    network, x = (
        accelerate_network(nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False)), FLOAT32),
        torch.ones(2, 8, 200, 192),
    )
    for _ in range(20):
        network.zero_grad()
        network(x).mean().backward()
    torch.testing.assert_close(network[0].weight.grad, torch.full((16, 8, 1, 1), 1 / 16), rtol=0.02, atol=0)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (2, 8, 30, 32, 33), (4, 6)])
def test_mish_table_matches_float64(shape):
    x = (torch.randn(shape) * 6).bfloat16().requires_grad_()
    exact = x.detach().double().requires_grad_()
    actual, expected, grad = mish.Mish.apply(x), nn.functional.mish(exact), torch.randn(shape).bfloat16()
    actual.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close([actual.double(), x.grad.double()], [expected, exact.grad], rtol=2**-7, atol=1e-6)


def test_accelerate_network_preserves_state_dict():
    torch.testing.assert_close(
        accelerate_network(create_upstream_network(), FLOAT32).state_dict(),
        create_upstream_network().state_dict(),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_copied_network_uses_its_own_weights(duplicate):
    original, x = accelerate_network(create_upstream_network(), FLOAT32), torch.randn(1, 1, 8, 8, 8)
    before, other = original(x), duplicate(original)
    perturb_parameters(original)
    assert torch.equal(other(x), before)


@pytest.mark.parametrize(
    ("device", "native", "variable_value", "expected"),
    [
        ("cpu", True, "", torch.bfloat16),
        ("cpu", True, "0", torch.bfloat16),
        ("cpu", True, "1", torch.float32),
        ("cpu", False, "", torch.float32),
        ("mps", True, "", torch.float32),
        ("cuda", True, "", torch.bfloat16),
        ("cuda", False, "", torch.float16),
        ("cuda", True, "true", torch.float32),
    ],
)
def test_get_autocast_dtype_follows_device_and_environment(device, native, variable_value, expected, monkeypatch):
    monkeypatch.setattr(config, "NATIVE_BFLOAT16", native)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8 if native else 7, 0))
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", variable_value)
    assert config.get_autocast_dtype(torch.device(device)) == expected


def test_cuda_inference_dtype_is_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert config.get_autocast_dtype(torch.device("cuda"), training=False) == torch.float16


def test_accelerate_variable_selects_reference_path(monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    monkeypatch.setenv("NNUNET_EXT_ACCELERATE", "0")
    network, x = accelerate_network(create_upstream_network()), torch.randn(1, 1, 8, 8, 8)
    assert torch.equal(network(x), create_upstream_network()(x))
    assert [module for module in network.modules() if "forward" in vars(module)] == [network]
    resolved = config.AccelerationConfig.resolve(torch.device("cuda"), training=True, batch_voxels=1)
    assert (resolved.accelerate, resolved.cuda_graphs) == (False, False)


@pytest.mark.parametrize("network_class", NETWORKS)
def test_restore_network_removes_all_overrides_after_activation_checkpointing(network_class):
    network = accelerate_network(create_network(network_class, 2, 3, 4), FLOAT32)
    apply_activation_checkpointing(network)
    assert [name for name, module in restore_network(network).named_modules() if "forward" in vars(module)] == []


def test_accelerate_network_keeps_foreign_forward():
    network = nn.Sequential(nn.Conv2d(1, 1, 1))
    network[0].forward = torch.neg
    assert accelerate_network(network, FLOAT32)(torch.ones(1, 1, 2, 2)).sum() == -4


@pytest.mark.parametrize("network_class", [PlainConvUNet, TGUNet, MSFANet, DenseBiFPN])
def test_activation_checkpointing_saves_less_and_changes_nothing(network_class):
    if network_class is PlainConvUNet:
        original = create_network(PlainConvUNet, 2, 4, 4)
    else:
        original = perturb_parameters(network_class(create_spec(2, widths=(4, 8, 8, 8), norm="BatchNorm")))
    networks = [accelerate_network(network, FLOAT32) for network in (original, copy.deepcopy(original))]
    x, saved_sizes = torch.randn(2, 1, 32, 32), [[], []]
    apply_activation_checkpointing(networks[1])
    for network, sizes in zip(networks, saved_sizes, strict=True):
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            loss = sum(logits.square().mean() for logits in network(x))
        loss.backward()
    assert sum(saved_sizes[1]) < (0.4 if network_class is PlainConvUNet else 0.5) * sum(saved_sizes[0])
    torch.testing.assert_close(*([p.grad for p in network.parameters()] for network in networks))
    torch.testing.assert_close(*([b for b in network.buffers() if b.is_floating_point()] for network in networks))
