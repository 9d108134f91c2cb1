from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch.nn.functional import interpolate, one_hot, pad

from nnunet_ext.datasets.case_preprocessing import preprocess_case
from nnunet_ext.inference.model import load_model
from nnunet_ext.inference.sliding_window import input_resampling, slab_stream
from nnunet_ext.inference.sliding_window.agreement import PassAgreement
from nnunet_ext.inference.sliding_window.logit_resampling import convert_logits_to_mask
from nnunet_ext.inference.sliding_window.slab_stream import SlabStream
from nnunet_ext.inference.sliding_window.tiles import Tiling, compute_tile_weights
from nnunet_ext.inference.sliding_window.window import SlidingWindow
from nnunet_ext.utils.errors import UserError
from tests.inference.builders import REGIONS, make_model, make_scan

CPU = torch.device("cpu")
patch_sizes = st.lists(st.integers(4, 9), min_size=2, max_size=3)


@given(patch_sizes, st.tuples(*[st.integers(0, 14)] * 3), st.floats(0.3, 1), st.booleans(), st.integers(1, 5))
def test_tiling_covers_every_voxel_before_its_slice_is_final(patch_size, extra, step_size, sparse, batch_size):
    shape = np.add((1, *patch_size)[-3:], extra).tolist()
    tiling = Tiling(shape, patch_size, step_size, sparse)
    covered, cores, final = np.zeros(shape, bool), np.zeros(shape, int), []
    for row in tiling.iter_rows(batch_size):
        for origin in row.required:
            covered[tiling.get_box(origin)] = True
        for origin in row.required + row.optional:
            assert origin[0] >= len(final)
            assert covered[tiling.get_box(origin)].all()
            cores[tiling.get_core(origin)] += 1
        final += row.finished
        assert covered[: len(final)].all()
        assert sparse or not row.optional
    assert final == list(range(shape[0]))
    assert (cores == 1).all()


@given(size=st.integers(16, 128), extra=st.integers(0, 400), step_size=st.floats(0.2, 0.5))
def test_tiling_sparse_contains_lesion_of_eight_voxels_in_one_required_tile(size, extra, step_size):
    starts = Tiling((size + extra, size, size), (size,) * 3, step_size, sparse=True).required[0]
    for low in range(size + extra - 8 + 1):
        assert any(start <= low and low + 8 <= start + size for start in starts)


@pytest.mark.upstream
@given(st.tuples(*[st.integers(4, 40)] * 3), st.tuples(*[st.integers(0, 500)] * 3), st.floats(0.3, 1))
@settings(max_examples=30)
def test_tiling_matches_upstream_starts_and_weights(patch_size, extra, step_size):
    shape = np.add(patch_size, extra).tolist()
    assert Tiling(shape, patch_size, step_size).starts == compute_steps_for_sliding_window(shape, patch_size, step_size)
    expected = compute_gaussian(patch_size, sigma_scale=1 / 8, value_scaling_factor=10, device=CPU)
    assert torch.equal(compute_tile_weights(patch_size, CPU), expected.float())


def collect_logits(window):
    return torch.cat(list(window.iter_logits()), 1)


@given(patch_sizes, st.tuples(*[st.integers(1, 14)] * 3), st.integers(1, 5), st.sets(st.integers(0, 1)), st.booleans())
@settings(max_examples=40)
def test_sliding_window_reproduces_pointwise_network(patch_size, shape, batch_size, mirror_axes, sparse):
    """The mean of the folds is the identity. The head selects float32 sums, which are exact in the corners too."""
    volume, batch_sizes = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)), []

    def run_folds(tiles):
        batch_sizes.append(len(tiles))
        return [3 * tiles, -tiles]

    tiling = Tiling(shape, patch_size, 0.5, sparse)
    window = SlidingWindow(volume, run_folds, batch_size, tiling, sorted(mirror_axes), head=lambda x: x + 1)
    torch.testing.assert_close(collect_logits(window), volume + 1)
    assert max(batch_sizes) <= batch_size
    assert sum(batch_sizes) == (tiling.tile_count - window.skipped_count) * 2 ** len(mirror_axes)


@pytest.mark.parametrize("has_regions", [False, True])
@pytest.mark.parametrize(
    ("logit", "index", "call_count"), [(-9, 0, 27), (5, 0, 27), (5, 30, 28), (-4, 30, 28), (-5, 30, 27)]
)
@pytest.mark.slow
def test_sliding_window_sparse_adds_tiles_only_around_foreground(has_regions, logit, index, call_count):
    volume, calls = torch.full((1, 104, 104, 104), -9.0), []
    volume[0, index, index, index] = logit

    def run_threshold(tiles):
        calls.append(1)
        return torch.cat([0 * tiles - 9 * has_regions, tiles], 1)

    tiling = Tiling(volume.shape[1:], (40, 40, 40), 0.5, sparse=True)
    logits = collect_logits(SlidingWindow(volume, run_threshold, 1, tiling, has_regions=has_regions))
    np.testing.assert_allclose(logits[-1], volume[0], rtol=5e-3)
    assert len(calls) == call_count  # of 125


@pytest.mark.parametrize("has_regions", [False, True])
def test_pass_agreement_equals_pooled_dice_of_all_pairs(has_regions):
    """Each fold shifts its input, so a mirrored pass shifts it the other way. The reference uses no tiles."""
    torch.manual_seed(0)
    volume = torch.randn(3, 5, 16, 13)
    folds = [lambda tiles: pad(tiles, (1, -1)) + tiles, lambda tiles: pad(tiles, (0, 0, 1, -1)) + tiles]
    agreement, tiling = PassAgreement(8, has_regions), Tiling(volume.shape[1:], (8, 8, 8), 0.5)
    window = SlidingWindow(volume, lambda x: (fold(x) for fold in folds), 3, tiling, (1, 2), agreement=agreement)
    collect_logits(window)

    passes = [fold(volume.flip(axes)).flip(axes) for fold, axes in product(folds, [(), (2,), (3,), (2, 3)])]
    masks = [each > 0 if has_regions else one_hot(each.argmax(0), 3).movedim(-1, 0) for each in passes]
    overlap = sum(2 * (first * second).sum((1, 2, 3)) for first, second in combinations(masks, 2))
    size = sum(first.sum((1, 2, 3)) + second.sum((1, 2, 3)) for first, second in combinations(masks, 2))
    assert agreement.compute_dice() == pytest.approx(dict(enumerate((overlap / size).tolist())))


@pytest.mark.parametrize("spacing", [(1, 0.8, 0.8), (5, 0.6, 0.6), (0.6, 4, 0.6), (1.6, 0.9, 0.7)])
@pytest.mark.parametrize(("channel", "dtype"), [("CT", "i2"), ("T1", "u2"), ("nonorm", ">f8")])
def test_stream_input_matches_host_preprocessing(tmp_path, spacing, channel, dtype, monkeypatch):
    monkeypatch.setattr(input_resampling, "_MIN_SLAB_VOXELS", 3000)
    monkeypatch.setattr(slab_stream, "SLAB_VOXELS", 3000)
    transposed = {"transpose_forward": [1, 0, 2], "transpose_backward": [1, 0, 2]}
    model = load_model(
        make_model(tmp_path, channels=[channel], plans=transposed, config={"use_mask_for_norm": [False]})
    )
    data = np.pad(np.abs(make_scan((20, 40, 16))), 2).astype(dtype)[None, :, ::-1, ::-1]
    data.flags.writeable = False
    plans, configuration = model.plans.plans, model.configuration.configuration
    expected, _, properties = preprocess_case(data, None, {"spacing": spacing}, plans, configuration)
    prepared = input_resampling.prepare_scan(data, {"spacing": spacing}, None, plans, configuration)
    assert prepared.properties == properties
    assert dtype == ">f8" or np.shares_memory(prepared.channels[0], data)
    np.testing.assert_allclose(prepared.stream_input(CPU)[:, :], expected, atol=1e-5 * np.abs(expected).max())


def convert_and_interpolate(logits, shape, model):
    """Return the mask on a grid of ``shape``, and torch's interpolation of the logits to it."""
    box = [[0, size] for size in shape]
    properties = {"spacing": [1, 1, 1], "shape_before_cropping": shape, "bbox_used_for_cropping": box}
    logits = torch.from_numpy(logits)
    mask = convert_logits_to_mask([(model, SlabStream(iter(logits.split(4, 1)), logits.shape, CPU))], properties)
    return mask, interpolate(logits[None], shape, mode="trilinear")[0]


def test_convert_logits_skips_background_slabs_without_changing_mask(model, monkeypatch):
    monkeypatch.setattr(slab_stream, "SLAB_VOXELS", 1000)
    logits = np.zeros((3, 90, 5, 5), np.float32)
    logits[0], logits[2, 47, 2, 2], logits[1, 89, 0, 0] = 1, 9, 9
    mask, interpolated = convert_and_interpolate(logits, (130, 7, 7), load_model(model))
    np.testing.assert_array_equal(mask, interpolated.argmax(0))
    assert set(np.unique(mask)) == {0, 1, 2}


@pytest.mark.parametrize("dataset", [{}, REGIONS])
@pytest.mark.parametrize("absent", [-1, -2])
def test_convert_logits_omits_losing_class_without_changing_mask(tmp_path, dataset, absent):
    model = load_model(make_model(tmp_path, dataset=dataset))
    logits = np.random.default_rng(0).standard_normal((model.labels.num_segmentation_heads, 9, 6, 5), np.float32)
    logits[absent] = -9
    mask, interpolated = convert_and_interpolate(logits, (14, 9, 7), model)
    np.testing.assert_array_equal(mask, model.labels.convert_logits_to_segmentation(interpolated))
    assert len(np.unique(mask)) == 2


@pytest.mark.parametrize(("channel", "value"), [(0, np.inf), (0, -np.inf), (1, np.nan), (2, np.inf)])
def test_convert_logits_rejects_nonfinite_values(model, channel, value):
    logits = np.zeros((3, 5, 5, 5), np.float32)
    logits[channel, 2, 2, 2] = value
    with pytest.raises(UserError, match="NaN or infinite"):
        convert_and_interpolate(logits, (7, 7, 7), load_model(model))
