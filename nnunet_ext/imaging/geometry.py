"""Voxel grids. World coordinates are ITK's: millimeters toward the patient's left, posterior and superior (LPS).

Sizes, spacings and indices are in SimpleITK's order (x, y, z); arrays are in NumPy's (z, y, x).
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from nnunet_ext.utils.errors import UserError

GRID_TOLERANCE = 0.25  # voxels
COSINE_TOLERANCE = 0.002  # covers direction cosines that were rounded to three decimals and orthogonalized again


@dataclass(frozen=True, eq=False)
class Grid:
    """A size, and the homogeneous matrix that maps a voxel's index to the world coordinates of its center."""

    size: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_image(cls, image: sitk.Image | sitk.ImageFileReader) -> Self:
        dimension = image.GetDimension()
        steps = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
        return cls.from_steps(image.GetSize(), steps.T, image.GetOrigin())

    @classmethod
    def from_steps(cls, size: tuple[int, ...], steps: ArrayLike, origin: ArrayLike) -> Self:
        """Create a grid from ``steps``, which has a row for each axis: the world vector from one voxel to the next."""
        affine = np.eye(len(size) + 1)
        affine[:-1, :-1], affine[:-1, -1] = np.transpose(steps), origin
        return cls(size, affine)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:-1, :-1], axis=0)

    @property
    def direction(self) -> np.ndarray:
        """The direction cosines, with a column for each axis."""
        return self.affine[:-1, :-1] / self.spacing

    @property
    def origin(self) -> np.ndarray:
        return self.affine[:-1, -1]

    @property
    def voxel_volume(self) -> float:
        """The volume of a voxel in cubic millimeters, or its area in square millimeters in 2D."""
        return abs(float(np.linalg.det(self.affine)))

    @property
    def shear(self) -> float:
        """The largest cosine between two axes."""
        return float(np.abs(self.direction.T @ self.direction - np.eye(len(self.size))).max())

    @property
    def orientation(self) -> str:
        """The anatomical directions in which the three axes point, such as ``"LPS"``."""
        return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(self.direction.ravel())

    @property
    def corners(self) -> np.ndarray:
        """The world coordinates of the corner voxels' centers, with shape (2 ** dimension, dimension)."""
        return np.array(list(itertools.product(*((0, length - 1) for length in self.size), [1]))) @ self.affine[:-1].T

    def permute_axes(self, axes: Iterable[int], flipped_axes: Iterable[int] = ()) -> "Grid":
        """Return the same voxels with their axes in the order ``axes``, and then with ``flipped_axes`` reversed."""
        order = list(axes)
        grid = Grid(tuple(self.size[axis] for axis in order), self.affine[:, [*order, -1]])
        for axis in flipped_axes:
            grid.affine[:, -1] += grid.affine[:, axis] * (grid.size[axis] - 1)
            grid.affine[:, axis] *= -1
        return grid

    def reorient_axes(self, orientation: str) -> "Grid":
        """Return the same voxels with their axes permuted and flipped to ``orientation``. A 2D grid is unchanged."""
        if len(self.size) == 2:
            return self
        current = self.orientation
        current_axes = ["LPSRAI".index(letter) % 3 for letter in current]
        axes = [current_axes.index("LPSRAI".index(letter) % 3) for letter in orientation]
        return self.permute_axes(axes, [axis for axis, letter in enumerate(orientation) if letter not in current])

    def to_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the continuous indices of world ``points``, which have the shape (..., dimension)."""
        return (points - self.origin) @ np.linalg.inv(self.affine[:-1, :-1]).T

    def create_image(self, array: np.ndarray) -> sitk.Image:
        return self.apply_to_image(sitk.GetImageFromArray(array, isVector=False))

    def apply_to_image(self, image: sitk.Image) -> sitk.Image:
        """Set the spacing, direction and origin of ``image`` in place, and return it."""
        image.SetSpacing(self.spacing.tolist())
        image.SetDirection(self.direction.ravel().tolist())
        image.SetOrigin(self.origin.tolist())
        return image

    def __str__(self) -> str:
        return f"size {_format_vector(self.size)}, spacing {_format_vector(self.spacing)} mm"


def create_image_like(array: np.ndarray, reference: sitk.Image) -> sitk.Image:
    """Return an image of ``array`` with the spacing, origin and direction of ``reference``."""
    image = sitk.GetImageFromArray(array, isVector=False)
    image.CopyInformation(reference)
    return image


def is_orientation(code: str) -> bool:
    """Return whether ``code`` has one letter for each axis: L or R, P or A, and S or I, in any order."""
    return sorted("LPSRAI".find(letter) % 3 for letter in code) == [0, 1, 2] and set(code) <= set("LPSRAI")


def get_orientation(image: sitk.Image) -> str:
    """Return the anatomical directions in which a 3D image's axes point, such as ``"LPS"``."""
    return Grid.from_image(image).orientation


def reorient_image(image: sitk.Image, orientation: str = "RAS") -> sitk.Image:
    """Permute and flip the axes to ``orientation``. Voxels keep their world coordinates. A 2D image is unchanged."""
    if image.GetDimension() == 2 or get_orientation(image) == orientation:
        return image
    return sitk.DICOMOrient(image, orientation)


def align_to_reference(mask: sitk.Image, reference: sitk.Image, name: object = "The mask") -> sitk.Image:
    """Return ``mask`` in the axis order and with the geometry of ``reference``. See ``reorient_array``."""
    array = reorient_array(sitk.GetArrayViewFromImage(mask), Grid.from_image(mask), Grid.from_image(reference), name)
    return create_image_like(array, reference)


def reorient_array(array: np.ndarray, source: Grid, target: Grid, name: object) -> np.ndarray:
    """Return a view of ``array``, which is on the grid ``source``, with its axes permuted and flipped to ``target``.

    Nothing is interpolated. If the grids do not have the same voxels in world coordinates, a UserError describes the
    difference and calls the array ``name``.
    """
    if len(source.size) != len(target.size):
        if max(source.size, target.size, key=len)[2] > 1:
            raise _make_grid_error(name, [f"its size is {_format_vector(source.size)}, expected {target}"])
        plane = reorient_array(array.reshape(source.size[1::-1]), _to_2d(source), _to_2d(target), name)
        return plane.reshape(target.size[::-1])
    cosines = np.linalg.solve(source.direction, target.direction)
    axes = np.abs(cosines).argmax(axis=0)  # the source axis along each target axis
    if len(set(axes)) < len(axes):
        axes = np.arange(len(axes))
    flipped_axes = tuple(np.flatnonzero(cosines[axes, np.arange(len(axes))] < 0).tolist())
    if differences := _describe_differences(source.permute_axes(axes, flipped_axes), target):
        raise _make_grid_error(name, differences)
    return np.flip(array.T.transpose(axes), flipped_axes).T


def _describe_differences(actual: Grid, expected: Grid) -> list[str]:
    """Describe how two grids of one axis order differ. The list is empty if their voxels correspond by index.

    They do if all corners are within GRID_TOLERANCE. Rounding of the direction cosines rotates a grid about one corner,
    which is tolerated at any image size up to COSINE_TOLERANCE, and beyond it while no voxel moves by half a voxel.
    """
    if tuple(actual.size) != tuple(expected.size):
        return [f"it has {actual}, expected {expected}"]
    offsets = np.abs(expected.to_indices(actual.corners) - expected.to_indices(expected.corners)).max(axis=1)
    if offsets.max() <= GRID_TOLERANCE:
        return []
    differences = []
    if (np.abs(actual.spacing / expected.spacing - 1) * np.subtract(expected.size, 1)).max() > GRID_TOLERANCE:
        differences.append(
            f"its spacing is {_format_vector(actual.spacing)} mm, expected {_format_vector(expected.spacing)}"
        )
    cosine_error = np.abs(actual.direction - expected.direction).max()
    if cosine_error > COSINE_TOLERANCE and offsets.max() >= 0.5:
        differences.append(
            f"its direction cosines are {_format_vector(actual.direction.round(5))}, "
            f"expected {_format_vector(expected.direction.round(5))}"
        )
    if not offsets.min() <= GRID_TOLERANCE:
        differences.append(
            f"its origin is {_format_vector(actual.origin)} mm, expected {_format_vector(expected.origin)}"
        )
    return differences and [*differences, f"corners are up to {offsets.max():.2f} voxels apart"]


def _make_grid_error(name: object, differences: list[str]) -> UserError:
    return UserError(
        f"{name} is not aligned with the grid of its reference: {'; '.join(differences)}. Check that the two belong "
        "together, and export them on one grid. If only a header is wrong, copy the correct one to that file."
    )


def _format_vector(values: ArrayLike) -> str:
    return f"({', '.join(f'{value + 0:.7g}' for value in np.ravel(values))})"


def _to_2d(grid: Grid) -> Grid:
    """Return the 2D grid that ITK derives from a single slice."""
    affine = grid.affine[np.ix_([0, 1, -1], [0, 1, -1])]
    if abs(np.linalg.det(affine)) < 1e-6:
        affine[:2, :2] = np.diag(grid.spacing[:2])
    return Grid(grid.size[:2], affine)


def get_nnunet_properties(image: sitk.Image, original_orientation: str | None = None) -> dict[str, Any]:
    """Return the properties that nnU-Net's SimpleITK readers record. A 2D image counts as one very thick slice."""
    header = {"spacing": image.GetSpacing(), "origin": image.GetOrigin(), "direction": image.GetDirection()}
    if original_orientation:
        header["original_orientation"] = original_orientation
    return {"sitk_stuff": header, "spacing": [999 * max(image.GetSpacing()), *image.GetSpacing()[::-1]][-3:]}
