import torch
from torch import nn

from nnunet_ext.architectures import dense_bifpn
from tests.architectures.contract import (
    NetworkContract,
    apply_mish,
    assert_close,
    convolve_by_shifts,
    convolve_pointwise,
    create_spec,
    normalize_instances,
    perturb_parameters,
)


def compute_fusion(node, *inputs):
    weights = [max(weight, 0) for weight in node.weights.tolist()]
    fused = sum(w * x for w, x in zip(weights, inputs, strict=True)) / (sum(weights) + 1e-4)
    return normalize_instances(
        convolve_pointwise(convolve_by_shifts(fused, node.depthwise.weight), node.pointwise[0]), node.pointwise[1]
    ).relu()


def upsample_nearest(x):
    for axis in range(2, x.ndim):
        x = x.repeat_interleave(2, axis)
    return x


def downsample_max(x):
    for axis in range(2, x.ndim):
        x = x.unflatten(axis, (-1, 2)).amax(axis + 1)
    return x


class TestDenseBiFPN(NetworkContract):
    name = "DenseBiFPN"

    def check_blocks(self, spec, size):
        p0, p1, p2 = (torch.randn(2, c, *(n * 2 // 2**stage for n in size)) for stage, c in enumerate(spec.widths))

        block = perturb_parameters(dense_bifpn.DenseBlock(spec, 1, 8))
        first = apply_mish(normalize_instances(convolve_by_shifts(p0, block.first[0].weight), block.first[1]))
        second = convolve_by_shifts(torch.cat([first, p0], 1), block.second[0].weight)
        assert_close(block(p0), apply_mish(normalize_instances(second, block.second[1])))

        fpn = perturb_parameters(dense_bifpn.BiFPN(spec))
        fpn.bottom_up[0].weights.data[1] = -0.5
        middle = compute_fusion(fpn.top_down[1], p1, convolve_pointwise(upsample_nearest(p2), fpn.ups[1][0]))
        out0 = compute_fusion(fpn.top_down[0], p0, convolve_pointwise(upsample_nearest(middle), fpn.ups[0][0]))
        out1 = compute_fusion(fpn.bottom_up[0], p1, middle, convolve_pointwise(downsample_max(out0), fpn.downs[0][1]))
        out2 = compute_fusion(fpn.bottom_up[1], p2, convolve_pointwise(downsample_max(out1), fpn.downs[1][1]))
        assert_close(fpn([p0, p1, p2]), [out0, out1, out2])

    def test_fusion_initializes_to_mean_of_inputs(self):
        fusion = dense_bifpn.DenseBiFPN(create_spec(widths=(4, 5))).pyramid.top_down[0]
        a, b = torch.randn(2, 2, 4, 3, 4, 5)
        assert_close(fusion(a, b), normalize_instances((a + b) / 2, fusion.pointwise[1]).relu())

    def test_dropout_follows_fourth_stage(self):
        stages = self.build_network(create_spec(widths=(4,) * 5)).stages
        assert [isinstance(stage[-1], nn.Dropout) for stage in stages] == [False, False, False, True, False]

    def test_lung_masking_ignores_voxels_outside_mask(self):
        network = self.build_network(create_spec(2, input_channels=2)).eval()
        scan = torch.randn(1, 2, 16, 16)
        scan[:, 1] = (torch.arange(16) < 8).float()
        other = scan.clone()
        other[:, 0, :, 8:] += 3
        other[:, 1] = other[:, 1] * 0.3 + 0.4  # a blurred mask
        assert not torch.allclose(network(scan)[0], network(other)[0], atol=0.01)
        network.lungs.enabled.fill_(True)
        assert torch.equal(network(scan)[0], network(other)[0])
        other[:, 0, :, :8] += 1
        assert not torch.allclose(network(scan)[0], network(other)[0], atol=0.01)
