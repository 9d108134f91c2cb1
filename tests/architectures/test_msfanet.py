import pytest
import torch
from torch.nn import functional

from nnunet_ext.architectures import msfanet
from tests.architectures.contract import (
    NetworkContract,
    assert_close,
    average_spatially,
    convolve_by_shifts,
    convolve_pointwise,
    create_spec,
    expand_channels,
    normalize_instances,
    perturb_parameters,
)


def compute_spatial_mask(layers, neighbor, finer):
    (first, first_norm, _), resize, norm, _, last = layers
    hidden = normalize_instances(convolve_pointwise(neighbor, first), first_norm).relu()
    resize_op = getattr(functional, f"conv{'' if finer else '_transpose'}{hidden.ndim - 2}d")
    assert set(resize.weight.shape[2:]) == {2}
    return convolve_pointwise(
        normalize_instances(resize_op(hidden, resize.weight, stride=2), norm).relu(), last
    ).sigmoid()


class TestMSFANet(NetworkContract):
    name = "MSFANet"

    def check_blocks(self, spec, size):
        maps = [torch.randn(2, c, *(n * 2 // 2**stage for n in size)) for stage, c in enumerate(spec.widths)]

        drc, x = perturb_parameters(msfanet.Residual(spec, 1, 8, None, dilation=2)), maps[0]
        first = functional.leaky_relu(normalize_instances(convolve_by_shifts(x, drc.first[0].weight), drc.first[1]))
        second = normalize_instances(convolve_by_shifts(first, drc.second[0].weight, dilation=2), drc.second[1])
        assert_close(
            drc(x),
            functional.leaky_relu(
                second + normalize_instances(convolve_pointwise(x, drc.shortcut[0]), drc.shortcut[1])
            ),
        )

        for stage, neighbors in ((0, [1]), (1, [0, 2])):
            msfa, x, products = perturb_parameters(msfanet.NeighborAttention(spec, stage)), maps[stage], []
            for n, channel, spatial in zip(neighbors, msfa.channel, msfa.spatial, strict=True):
                products.append(x * expand_channels(channel(average_spatially(maps[n])).sigmoid(), x))
                products.append(x * compute_spatial_mask(spatial, maps[n], n < stage))
            assert_close(msfa(maps), x + convolve_pointwise(torch.cat(products, 1), msfa.merge))

        head, mode = perturb_parameters(msfanet.FusedHead(spec, 2)), "bilinear" if spec.dims == 2 else "trilinear"
        levels = [convolve_pointwise(x, conv) for x, conv in zip(maps, head.compress, strict=False)]
        total = sum(functional.interpolate(level, maps[0].shape[2:], mode=mode) for level in levels)
        assert_close(head(maps, False), [convolve_pointwise(total, head.last)])

    def test_dilation_is_limited_to_encoder(self):
        network = self.build_network(create_spec())
        assert {block.second[0].dilation for block in network.stages} == {(2, 2, 2)}
        assert {block.second[0].dilation for block in network.decoder.blocks} == {(1, 1, 1)}

    @pytest.mark.parametrize("regions", [False, True])
    def test_threshold_is_stored_and_applies_only_in_evaluation(self, regions):
        spec, x = create_spec(2, num_classes=1 if regions else 2), torch.randn(1, 1, 32, 32)
        network, reloaded = self.build_network(spec), self.build_network(spec)
        before = network(x)[0]
        network.set_threshold(0.7, regions=regions)
        reloaded.load_state_dict(network.state_dict())
        assert_close(reloaded(x)[0], before)
        after = reloaded.eval()(x)[0]
        probability = before.sigmoid()[:, 0] if regions else before.softmax(1)[:, 1]
        assert ((probability > 0.5) & (probability < 0.7)).any()
        assert torch.equal(after[:, 0] > 0 if regions else after.argmax(1) == 1, probability >= 0.7)
