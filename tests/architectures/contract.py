"""The requirements on every network. Its tests inherit ``NetworkContract`` and implement ``check_blocks``."""

import copy
import dataclasses
import itertools
from functools import partial

import pytest
import torch
from torch import nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.architectures.spec import NetworkSpec
from nnunet_ext.trainers.name_parser import list_variants
from nnunet_ext.trainers.registry import get_trainer_class


def create_spec(dims=3, widths=(6, 12, 20, 20), input_channels=1, num_classes=3, norm="InstanceNorm"):
    kernels, strides = [[3] * dims] * len(widths), [[1] * dims] + [[2] * dims] * (len(widths) - 1)
    layer = partial(getattr(nn, f"{norm}{dims}d"), affine=True)
    return NetworkSpec(input_channels, num_classes, widths, kernels, strides, layer)


THICK = dataclasses.replace(
    create_spec(), kernels=[[1, 3, 3]] * 2 + [[3, 3, 3]] * 2, strides=[[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2]]
)
CPU = torch.device("cpu")
PLANS = {
    "2d": (create_spec(2), (2, 1, 24, 40)),
    "3d": (create_spec(), (2, 1, 8, 16, 24)),
    "thick slices": (THICK, (2, 1, 6, 8, 16)),
    "odd sizes": (create_spec(widths=(6, 12, 20)), (2, 1, 7, 9, 13)),
    "three channels, one region": (create_spec(2, input_channels=3, num_classes=1), (2, 3, 16, 24)),
    "two stages": (create_spec(widths=(6, 12)), (2, 1, 8, 8, 8)),
    "seven stages": (create_spec(2, widths=(6,) * 7), (1, 1, 64, 128)),
    "batch norm on one sample": (create_spec(2, norm="BatchNorm"), (1, 1, 16, 24)),
}


def perturb_parameters(module):
    """Move every parameter off its initial value, where a zero or a one could hide a mistake."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


def convolve_pointwise(x, conv):
    y = torch.einsum("oi,ni...->no...", conv.weight.flatten(1), x)
    return y if conv.bias is None else y + conv.bias.view(-1, *[1] * (x.ndim - 2))


def normalize_instances(x, norm):
    axes, shape = tuple(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    centered = x - x.mean(axes, True)
    return centered / (centered.square().mean(axes, True) + 1e-5).sqrt() * norm.weight.view(shape) + norm.bias.view(
        shape
    )


def convolve_by_shifts(x, weight, dilation=1):
    """A convolution that keeps the size, as a sum of shifted copies. One input channel per filter means depthwise."""
    kernel, total = weight.shape[2:], 0
    padded = nn.functional.pad(x, [dilation * (k // 2) for k in reversed(kernel) for _ in "lr"])
    matrix = weight if weight.shape[1] == x.shape[1] else torch.diag_embed(weight[:, 0].movedim(0, -1), 0, 0, 1)
    for tap in itertools.product(*map(range, kernel)):
        window = [slice(t * dilation, t * dilation + n) for t, n in zip(tap, x.shape[2:], strict=True)]
        total = total + torch.einsum("oi,ni...->no...", matrix[(..., *tap)], padded[(..., *window)])
    return total


def apply_mish(x):
    return x * torch.tanh(torch.log(1 + torch.exp(x)))


def average_spatially(x):
    return x.flatten(2).mean(2)


def expand_channels(values, x):
    return values.view(*values.shape, *[1] * (x.ndim - 2))


class NetworkContract:
    name: str

    def check_blocks(self, spec, size):
        """Compare each block with its definition, on maps of ``size`` at stage 1."""
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _use_seeded_float32(self, monkeypatch):
        monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
        torch.manual_seed(0)

    def build_network(self, spec, variant=None):
        trainer = get_trainer_class("_".join(filter(None, [f"nnUNetTrainer{self.name}", variant])))
        return trainer.network_class(spec, **trainer.network_options)

    @property
    def variants(self):
        return list(list_variants(self.name))

    def check_training(self, network, shape):
        outputs = accelerate_network(network)(torch.randn(shape))
        supervision = network.decoder.supervision
        assert sum(weight for _, weight in supervision) == pytest.approx(1)
        assert list(supervision[0].scale) == [1] * (len(shape) - 2)
        for logits, (scale, _) in zip(outputs, supervision, strict=True):
            assert list(logits.shape[2:]) == [round(n * s) for n, s in zip(shape[2:], scale, strict=True)]
        sum(logits.square().mean() for logits in outputs).backward()
        assert [key for key, p in network.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
        return outputs

    @pytest.mark.parametrize("plan", PLANS)
    def test_training_outputs_have_supervision_shapes_and_gradients(self, plan):
        spec, shape = PLANS[plan]
        outputs = self.check_training(self.build_network(spec), shape)
        assert {logits.shape[:2] for logits in outputs} == {(shape[0], spec.num_classes)}

    @pytest.mark.parametrize("plan", ["2d", "thick slices"])
    def test_variants_have_finite_gradients(self, plan):
        spec, shape = PLANS[plan]
        for variant in self.variants:
            self.check_training(self.build_network(spec, variant), shape)

    @pytest.mark.parametrize("plan", ["2d", "odd sizes"])
    def test_reloaded_network_returns_first_output_without_supervision(self, plan):
        spec, shape = PLANS[plan]
        trained, fresh, x = (
            accelerate_network(perturb_parameters(self.build_network(spec))).eval(),
            self.build_network(spec).eval(),
            torch.randn(shape),
        )
        fresh.decoder.deep_supervision = False
        fresh.load_state_dict(trained.state_dict())
        assert_close(fresh(x), trained(x)[0])

    def test_accelerated_gradients_match_reference(self):
        spec, shape = PLANS["odd sizes"]
        reference, x = perturb_parameters(self.build_network(spec)).double().eval(), torch.randn(shape).double()
        accelerated = accelerate_network(copy.deepcopy(reference))
        for network in (reference, accelerated):
            sum(logits.square().mean() for logits in network(x)).backward()
        assert_close(*({key: p.grad for key, p in network.named_parameters()} for network in (accelerated, reference)))

    def test_bfloat16_error_is_near_that_of_autocast(self):
        spec, shape = PLANS["3d"]
        network, x = self.build_network(spec).eval().requires_grad_(False), torch.randn(shape)
        expected = network(x)[0]
        with torch.autocast("cpu", torch.bfloat16):
            autocast_error = (network(x)[0] - expected).norm()
        actual = accelerate_network(network, AccelerationConfig(CPU, torch.bfloat16))(x)[0]
        assert actual.dtype == torch.float32
        # The lower bound fails if the network has ignored the dtype.
        assert 0.1 * autocast_error < (actual - expected).norm() < min(2 * autocast_error, 0.08 * expected.norm())

    def test_class_count_affects_only_seg_layers(self):
        two, five = (self.build_network(create_spec(num_classes=n)).state_dict() for n in (2, 5))
        differing = [key for key in two if two[key].shape != five[key].shape]
        assert differing
        assert [key for key in differing if ".seg_layers." not in key] == []

    def test_variants_compute_different_outputs(self):
        """Under one seed, equal networks would give equal outputs. One variant may spell out the default."""
        spec, shape = PLANS["2d"]
        x, outputs = torch.randn(shape), {}
        for variant in [None, *self.variants]:
            torch.manual_seed(1)
            network = self.build_network(spec, variant).eval()
            outputs[variant] = network(x)[0] * network.decoder.supervision[0].weight
        equal_pairs = [(a, b) for a, b in itertools.combinations(outputs, 2) if torch.allclose(outputs[a], outputs[b])]
        assert equal_pairs in ([], [(None, "depthwiseTEM")], [(None, "trueRatio")])

    @pytest.mark.parametrize(("dtype", "training"), [(torch.float32, False), (torch.bfloat16, True)])
    def test_compile_traces_one_graph(self, dtype, training):
        """The networks branch on bfloat16 alone, so float16 traces as float32 does."""
        spec, shape = PLANS["two stages"]
        network, x = self.build_network(spec).train(training), torch.randn(shape)
        accelerate_network(network, AccelerationConfig(CPU, dtype, compile=True, training=training))
        torch.compiler.reset()
        actual, expected = torch.compile(network, backend="eager", fullgraph=True)(x), network(x)
        if dtype == torch.float32:
            assert_close(actual, expected)
        else:
            assert (actual[0] - expected[0]).norm() < 0.08 * expected[0].norm()

    def test_forward_rejects_wrong_channel_count(self):
        with pytest.raises(ValueError, match="takes 2 input channels and got 1"):
            self.build_network(create_spec(2, input_channels=2))(torch.zeros(1, 1, 16, 16))

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
    def test_cuda_logits_match_cpu(self, monkeypatch):
        spec, shape = PLANS["3d"]
        network, x = self.build_network(spec).eval(), torch.randn(shape)
        expected = network(x)[0].detach()
        monkeypatch.delenv("NNUNET_EXT_FLOAT32")
        actual = accelerate_network(network.cuda())(x.cuda())[0]
        actual.sum().backward()
        assert (actual.cpu() - expected).norm() < 0.08 * expected.norm()

    @pytest.mark.parametrize("size", [(6, 10), (4, 6, 10)])
    def test_blocks_match_definitions(self, size):
        self.check_blocks(create_spec(len(size), widths=(8, 32, 16)), size)
