import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from nnunet_ext.utils.grouping import group_by_keys

keys = st.none() | st.integers(0, 5)


@given(st.lists(st.tuples(keys, keys), min_size=1, max_size=10))
def test_group_by_keys_matches_connected_components(items):
    adjacency = [[any(a == b is not None for a, b in zip(x, y, strict=True)) for x in items] for y in items]
    assert group_by_keys(*zip(*items, strict=True)) == tuple(connected_components(np.array(adjacency))[1])
