import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.imaging.polygons import fill_polygons

halves = st.integers(-6, 26).map(lambda number: number / 2)


@given(st.lists(st.tuples(halves, halves), min_size=3, max_size=7))
def test_fill_polygons_matches_winding_number(points):
    def is_inside(x, y):
        winding_angle = 0
        for start, end in zip(points, points[1:] + points[:1], strict=True):
            product = complex(end[0] - x, end[1] - y) * complex(start[0] - x, y - start[1])
            if product.imag == 0 and product.real <= 0:  # on the edge
                return True
            winding_angle += np.angle(product)
        return round(winding_angle / (2 * np.pi)) % 2 == 1

    expected = [[is_inside(x, y) for x in range(11)] for y in range(9)]
    np.testing.assert_array_equal(fill_polygons([np.array(points)], (9, 11)), expected)


def test_fill_polygons_includes_boundary_pixels_around_hole():
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    expected = np.zeros((9, 9), bool)
    expected[1:8, 1:8] = True
    expected[4, 4] = False
    np.testing.assert_array_equal(fill_polygons([1.001 + 6 * square, 2.999 + 2 * square], (9, 9)), expected)


def test_fill_polygons_rejects_too_many_crossings():
    with pytest.raises(ValueError, match="cross pixel rows"):
        fill_polygons([np.tile([(0.0, 0), (1, 512)], (10_000, 1))], (512, 512))
