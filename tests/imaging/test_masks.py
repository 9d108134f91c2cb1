import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from nnunet_ext.imaging.masks import find_bounding_box

shapes = array_shapes(min_dims=2, max_dims=3).map(lambda shape: (2, *shape))


@given(arrays(np.uint16, shapes, elements=st.sampled_from([1, 2, 256]), fill=st.just(0)))
def test_find_bounding_box_matches_scipy_on_union(masks):
    assert find_bounding_box(*masks) == next(iter(ndimage.find_objects(masks.any(0).astype(int))), None)
