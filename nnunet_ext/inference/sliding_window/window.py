"""nnU-Net's Gaussian-weighted sliding window, as a stream: each slab of logits is yielded as soon as it is final."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, combinations, compress, product
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.inference.sliding_window.accumulator import TileAccumulator
from nnunet_ext.inference.sliding_window.agreement import PassAgreement
from nnunet_ext.inference.sliding_window.slab_stream import SlabStream, get_slab_elements
from nnunet_ext.inference.sliding_window.tiles import Origin, Tiling

# A logit this far below the background's is a probability of about 1%. At 5%, real tumors were lost.
FOREGROUND_LOGIT_THRESHOLD = -4.5

Network = Callable[[Tensor], Tensor | Iterable[Tensor]]
"""Maps tiles (batch, channel, *patch) to float32 outputs (batch, output, *patch), or to those of each fold in turn.

The outputs may be on another device than the tiles. The window modifies them in place.
"""


@dataclass
class SlidingWindow:
    """Runs ``network`` over ``volume`` (channel, z, y, x), and accumulates on the device of ``volume``."""

    volume: Tensor | SlabStream
    network: Network
    batch_size: int
    tiling: Tiling
    mirror_axes: Sequence[int] = ()
    """Indices into the patch size."""
    has_regions: bool = False
    head: Callable[[Tensor], Tensor] | None = None
    """An affine map from the outputs (output, z, y, x) to logits. It commutes with the mean, so it is applied last."""
    agreement: PassAgreement | None = None
    temp_directory: Path | None = None
    member_count: int = 1
    """The number of windows that run at the same time, and divide the host memory for their sums."""
    on_tile: Callable[[], object] = lambda: None
    skipped_count: int = 0

    def iter_logits(self) -> Iterator[Tensor]:
        """Yield float32 slabs (class, z, y, x) in order, without the padding."""
        # nnU-Net sums logits in float16, and its rounding of the tiny weights in a scan's corners is part of its
        # result. Features are smaller than logits, and would underflow there.
        dtype = torch.float32 if self.head else torch.float16
        accumulator = TileAccumulator(self.tiling, dtype, self.volume.device, self.temp_directory, self.member_count)
        depths, rows, columns = self.tiling.unpadded
        slab_depth = 1
        for row in self.tiling.iter_rows(self.batch_size):
            start = row.finished.start
            inputs = self._read_inputs(slice(start, row.required[-1][0] + self.tiling.tile[0]))
            self._accumulate_tiles(row.required, inputs, start, accumulator)
            flags = [self._may_contain_foreground(origin, accumulator) for origin in row.optional]
            selected = list(compress(row.optional, torch.stack(flags).tolist() if flags else []))
            self._accumulate_tiles(selected, inputs, start, accumulator)
            del inputs
            for _ in range(len(row.optional) - len(selected)):
                self.skipped_count += 1
                self.on_tile()
            start, stop = max(start, depths.start), min(row.finished.stop, depths.stop)
            while start < stop:
                slab = slice(start, start := min(start + slab_depth, stop))
                logits = self._apply_head(accumulator.compute_means((slab, rows, columns)))
                slab_depth = max(get_slab_elements(logits.device) // logits[:, 0].numel(), 1)
                yield logits
            accumulator.release_blocks(row.finished.stop)

    def _read_inputs(self, depths: slice) -> Tensor:
        """Return a range of the padded volume. An axis is padded only if a single tile spans it."""
        inputs, sides = self.volume[:, depths], zip(self.tiling.unpadded, self.tiling.shape, strict=True)
        widths = [(side.start, size - side.stop) for side, size in sides]
        return functional.pad(inputs, list(chain(*widths[::-1]))) if any(map(any, widths)) else inputs

    def _accumulate_tiles(
        self, origins: Sequence[Origin], inputs: Tensor, offset: int, accumulator: TileAccumulator
    ) -> None:
        """Add the mean over mirrorings and folds for each tile. ``inputs`` starts at the slice ``offset``."""
        axes = [axis - len(self.tiling.patch_size) for axis in self.mirror_axes]
        mirrorings = list(chain.from_iterable(combinations(axes, count) for count in range(len(axes) + 1)))
        for passes in batched(product(origins, mirrorings), self.batch_size):
            tiles = [
                _flip_axes(inputs[:, *self.tiling.get_box((origin[0] - offset, *origin[1:]))], flipped)
                for origin, flipped in passes
            ]
            outputs, fold_count = self._sum_folds(torch.stack(tiles), passes)
            for (origin, flipped), output in zip(passes, outputs, strict=True):
                if not flipped:  # The next call of the network may overwrite its output.
                    total = output.clone() if axes else output
                else:
                    total.add_(output.flip(flipped))
                if flipped == mirrorings[-1]:
                    accumulator.add_tile(origin, total.to(inputs.device), 1 / (fold_count * len(mirrorings)))
                    if self.agreement:
                        self.agreement.finish_tile(origin)
                    self.on_tile()

    def _sum_folds(self, tiles: Tensor, passes: Sequence[tuple[Origin, tuple[int, ...]]]) -> tuple[Tensor, int]:
        """Return the sum (batch, output, z, y, x) of the folds' outputs, and the number of folds."""
        result = self.network(tiles.view(*tiles.shape[:2], *self.tiling.patch_size))
        total, fold_count = None, 0
        for outputs in [result] if isinstance(result, Tensor) else result:
            outputs = outputs.view(*outputs.shape[:2], *self.tiling.tile)
            for (origin, flipped), output in zip(passes, outputs, strict=True):
                if self.agreement:
                    self.agreement.add_pass(origin, self._apply_head(self._crop_core(output, origin, flipped)))
            total, fold_count = outputs if total is None else total.add_(outputs), fold_count + 1
        assert total is not None
        return total, fold_count

    def _crop_core(self, output: Tensor, origin: Origin, flipped: tuple[int, ...]) -> Tensor:
        """Return the core of a tile from an ``output`` that is mirrored along ``flipped``, in the scan's order."""
        for axis, side, start in zip((-3, -2, -1), self.tiling.get_core(origin), origin, strict=True):
            first = start + output.shape[axis] - side.stop if axis in flipped else side.start - start
            output = output.narrow(axis, first, side.stop - side.start)
        return _flip_axes(output, flipped)

    def _may_contain_foreground(self, origin: Origin, accumulator: TileAccumulator) -> Tensor:
        """Return a boolean on the device, so that the flags of a row are fetched together."""
        logits = self._apply_head(accumulator.compute_means(self.tiling.get_core(origin)))
        return (logits if self.has_regions else logits[1:].amax(0) - logits[0]).amax() > FOREGROUND_LOGIT_THRESHOLD

    def _apply_head(self, outputs: Tensor) -> Tensor:
        return self.head(outputs) if self.head else outputs


def _flip_axes(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor.flip(axes) if axes else tensor
