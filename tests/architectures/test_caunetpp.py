import functools

import torch
from torch import nn
from torch.nn import functional

from nnunet_ext.architectures import attention, caunetpp
from tests.architectures.contract import (
    NetworkContract,
    apply_mish,
    assert_close,
    average_spatially,
    convolve_by_shifts,
    convolve_pointwise,
    create_spec,
    expand_channels,
    normalize_instances,
    perturb_parameters,
)


def compute_coordinate_attention(block, x):
    conv, norm, _ = block.shared
    profiles = [x.movedim(axis, 2).flatten(3).mean(3) for axis in range(2, x.ndim)]
    hidden, start = apply_mish(normalize_instances(convolve_pointwise(torch.cat(profiles, 2), conv), norm)), 0
    for axis, gate in enumerate(block.gates, 2):
        weights = convolve_pointwise(hidden[:, :, start : start + x.shape[axis]], gate).sigmoid()
        start += x.shape[axis]
        x = (x.movedim(axis, 2) * weights.view(*weights.shape, *[1] * (x.ndim - 3))).movedim(2, axis)
    return x


def compute_scores(layers, pooled):
    return layers[2](apply_mish(layers[0](pooled)))


class TestCAUNetPP(NetworkContract):
    name = "CAUNetPP"

    def check_blocks(self, spec, size):
        x = torch.randn(2, 32, *size)
        gate = {name: perturb_parameters(block(spec, 32, nn.Mish)) for name, block in attention.GATES.items()}
        assert_close(gate["CA"](x), compute_coordinate_attention(gate["CA"], x))
        assert gate["SE"].score[0].out_features == 32 // 16
        assert_close(
            gate["SE"](x), x * expand_channels(compute_scores(gate["SE"].score, average_spatially(x)).sigmoid(), x)
        )
        assert_close(
            gate["ECA"](x),
            x
            * expand_channels(
                convolve_by_shifts(average_spatially(x)[:, None], gate["ECA"].score.weight)[:, 0].sigmoid(), x
            ),
        )
        cbam = gate["CBAM"]
        y = x * expand_channels(
            sum(compute_scores(cbam.channel, p) for p in (average_spatially(x), x.flatten(2).max(2).values)).sigmoid(),
            x,
        )
        spatial = (
            convolve_by_shifts(torch.stack([y.mean(1), y.max(1).values], 1), cbam.spatial.weight) + cbam.spatial.bias
        )
        assert_close(cbam(x), y * spatial.sigmoid())

        mcam, x = perturb_parameters(caunetpp.MCAM(spec, 1, 8, nn.Mish)), x[:, :8]
        conv, norm, _, coordinates = mcam.main
        main = compute_coordinate_attention(
            coordinates, apply_mish(normalize_instances(convolve_by_shifts(x, conv.weight), norm))
        )
        shortcut = normalize_instances(convolve_pointwise(x, mcam.shortcut[0]), mcam.shortcut[1])
        assert_close(mcam(x), convolve_pointwise(apply_mish(main + shortcut), mcam.last[1]))

    def test_nested_decoder_matches_unetpp_recursion(self):
        network, image = self.build_network(create_spec(2, widths=(4, 5, 6, 7, 8))), torch.randn(1, 1, 32, 32)

        @functools.cache
        def compute_node(row, column):
            if column == 0:
                return network.stages[row][1](functional.max_pool2d(compute_node(row - 1, 0), 2) if row else image)
            up = functional.interpolate(compute_node(row + 1, column - 1), scale_factor=2, mode="bilinear")
            return network.decoder.rows[row][column - 1](
                torch.cat([*(compute_node(row, c) for c in range(column)), up], 1)
            )

        heads = network.decoder.seg_layers
        assert_close(
            network(image), [head(compute_node(0, column)) for head, column in zip(heads, (4, 3, 2, 1), strict=True)]
        )

    def test_coordinate_attention_initializes_gates_near_one(self):
        gate = caunetpp.CAUNetPP(create_spec(3, widths=(4, 5))).stages[0][1][0].main[-1]
        x = torch.randn(2, 4, 3, 4, 5)
        torch.testing.assert_close(gate(x), x * 0.880797**3)

    def test_nested_decoder_nests_at_most_five_stages(self):
        assert [len(row) for row in self.build_network(create_spec(2, widths=(4,) * 8)).decoder.rows] == [
            4,
            3,
            2,
            1,
            1,
            1,
            1,
        ]
