import itertools
import math

import torch

from nnunet_ext.architectures import tgunet
from nnunet_ext.architectures.unet import run_stages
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


def compute_attention(attention, x):
    """Full attention for each head, masked to the tokens of the same stripe."""
    positions = torch.tensor(list(itertools.product(*map(range, x.shape[1:-1]))))
    query, key, value = (part.chunk(8, -1) for part in attention.qkv(x.flatten(1, -2)).chunk(3, -1))
    heads = []
    for head in range(8):
        stripe = positions[:, -2 if head < 4 else -1] // 2
        scores = query[head] @ key[head].mT / math.sqrt(query[head].shape[-1])
        heads.append(scores.masked_fill(stripe[:, None] != stripe, -math.inf).softmax(-1) @ value[head])
    return attention.project(torch.cat(heads, -1)).view_as(x)


class TestTGUNet(NetworkContract):
    name = "TGUNet"

    def check_blocks(self, spec, size):
        x = torch.randn(2, 32, *size)
        for dense in (False, True):
            tem = perturb_parameters(tgunet.TextureEnhancement(spec, 1, dense=dense))
            shapes = [tuple(conv.weight.shape[1:]) for conv, _, _ in tem.branches]
            assert shapes == [(32 if dense else 1, *[k] * spec.dims) for k in (3, 5, 7, 9)]
            branches = [
                normalize_instances(convolve_by_shifts(x, conv.weight), norm).relu() for conv, norm, _ in tem.branches
            ]
            scores = [score.exp() for score in tem.scorer(average_spatially(sum(branches))).chunk(4, 1)]
            assert_close(
                tem(x), sum(b * expand_channels(s / sum(scores), x) for b, s in zip(branches, scores, strict=True))
            )

        x = torch.randn(2, 16, *size)
        lem = perturb_parameters(tgunet.LocalEncoding(spec))
        first, norm, last = lem.body
        assert_close(
            lem(x),
            convolve_by_shifts(normalize_instances(convolve_pointwise(x, first), norm), last.weight)
            + expand_channels(last.bias[None], x)
            + x,
        )

        for tokens in (x, x[..., :5, :7], x[..., :1, :3]):  # Stripes of two do not divide the last two.
            cst, last = perturb_parameters(tgunet.CrossShapedTransformer(16)), tokens.movedim(1, -1)
            middle = compute_attention(cst.attention[1], cst.attention[0](last)) + last
            norm, widen, _, narrow = cst.mlp
            hidden = widen(norm(middle))
            assert_close(cst(tokens).movedim(1, -1), narrow(hidden * (1 + torch.erf(hidden / 2**0.5)) / 2) + middle)

    def test_modules_initialize_near_identity(self):
        network, x = self.build_network(create_spec()), torch.randn(2, 1, 16, 16, 16)
        stage_outputs = run_stages(network.stages, x)
        skips = network.encode(x)
        assert torch.equal(skips[-1], stage_outputs[-1])
        for textured, skip in zip(skips[:3], stage_outputs, strict=False):
            assert torch.corrcoef(torch.stack([textured.flatten(), skip.flatten()]))[0, 1] > 0.99

    def test_tem_applies_to_first_three_skips(self):
        network = self.build_network(create_spec(widths=(4, 6, 8, 10, 12)))
        assert [tem.branches[0][0].in_channels for tem in network.textures] == [4, 6, 8]

    def test_paper_suffix_selects_dense_tem_unless_variant_overrides(self):
        variants = ("paper", "TEM_paper", "depthwiseTEM_paper", "TEM")
        assert [self.build_network(create_spec(), v).textures[0].branches[0][0].groups for v in variants] == [
            1,
            1,
            6,
            6,
        ]
