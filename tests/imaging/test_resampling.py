import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from nnunet_ext.imaging.resampling import Resampler, create_planned_resampler

shapes = st.tuples(*[st.sampled_from([1, 2, 3, 4, 6, 8, 9, 12, 17, 40])] * 3)
spacings = st.tuples(*[st.sampled_from([0.7, 1.0, 2.5, 5.0])] * 3)
forced = st.sampled_from([None, None, True, False])


def make_configuration(kind, function="resample_data_or_seg_to_shape", **options):
    return {f"resampling_fn_{kind}": function, f"resampling_fn_{kind}_kwargs": options}


@pytest.mark.upstream
@settings(max_examples=120)
@given(shapes, shapes, spacings, spacings, st.sampled_from([0, 1, 3, 3]), forced)
def test_resample_values_matches_upstream(old, new, old_spacing, new_spacing, order, force):
    volume = np.random.default_rng(0).normal(size=old).astype(np.float32)
    options = {"order": order, "force_separate_z": force}
    resampler = create_planned_resampler(
        make_configuration("data", **options), "data", old, new, old_spacing, new_spacing
    )
    expected = resample_data_or_seg_to_shape(volume[None], new, old_spacing, new_spacing, **options)[0]
    np.testing.assert_allclose(resampler.resample_values(volume), expected, atol=5e-6, rtol=0)


@pytest.mark.upstream
@settings(max_examples=200)
@given(shapes, shapes, spacings, spacings, st.sampled_from([0, 1, 1, 1]), forced, st.sampled_from([0.05, 0.5, 1]))
def test_resample_labels_matches_upstream_including_ties(old, new, old_spacing, new_spacing, order, force, density):
    random = np.random.default_rng(0)
    volume = (random.integers(-1, 4, old) * (random.random(old) < density)).astype(np.int8)
    options = {"is_seg": True, "order": order, "force_separate_z": force}
    resampler = create_planned_resampler(
        make_configuration("seg", **options), "seg", old, new, old_spacing, new_spacing
    )
    expected = resample_data_or_seg_to_shape(volume[None], new, old_spacing, new_spacing, **options)[0]
    np.testing.assert_array_equal(resampler.resample_labels(volume), expected)


@given(shapes, shapes, st.sampled_from([None, 0, 1, 2]), st.sampled_from([1, 100, 1000]))
def test_resample_slab_in_torch_matches_numpy_volume(old, new, thick_axis, voxels):
    logits = np.random.default_rng(0).standard_normal((2, *old), np.float32)
    resampler = Resampler(old, new, 1, thick_axis)
    slabs = [
        resampler.resample_slab(torch.from_numpy(logits[:, resampler.get_source_rows(rows)]), rows, torch)
        for rows in resampler.split_rows(voxels)
    ]
    np.testing.assert_allclose(torch.cat(slabs, 1), list(map(resampler.resample_values, logits)), atol=1e-6, rtol=0)


def test_resample_values_matches_reference_values():
    ramp = np.array([[[0.0, 4.0]]])
    assert Resampler(ramp.shape, (1, 1, 4), 1).resample_values(ramp).tolist() == [[[0, 1, 3, 4]]]


@pytest.mark.parametrize(
    "configuration",
    [
        make_configuration("data", "resample_torch_fornnunet"),
        make_configuration("data", order=2),
        make_configuration("data", is_seg=True, order=1),
        make_configuration("data", order_z=1, force_separate_z=True),
    ],
)
def test_create_planned_resampler_declines_other_methods(configuration):
    assert create_planned_resampler(configuration, "data", (4, 4, 4), (8, 8, 8), (5, 1, 1), (2, 1, 1)) is None
