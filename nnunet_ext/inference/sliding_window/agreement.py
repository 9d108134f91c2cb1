"""How well the passes over a scan, which are its folds and mirrorings, agree on each label."""

from collections.abc import Hashable

import torch


class PassAgreement:
    """Pools the Dice score over all pairs of ``pass_count`` passes, for each output channel.

    If ``n`` passes predict a channel at a voxel, ``n * (n - 1)`` ordered pairs intersect there. So one vote count for
    each voxel replaces the comparison of all pairs.
    """

    def __init__(self, pass_count: int, has_regions: bool) -> None:
        self._pass_count, self._has_regions = pass_count, has_regions
        self._votes: dict[Hashable, torch.Tensor] = {}
        self._totals: torch.Tensor | None = None

    def add_pass(self, tile: Hashable, logits: torch.Tensor) -> None:
        """Count one pass's ``logits`` (channel, z, y, x). Different tiles must not overlap."""
        votes = logits > 0 if self._has_regions else logits == logits.amax(0)
        self._votes[tile] = self._votes[tile].add_(votes) if tile in self._votes else votes.float()

    def finish_tile(self, tile: Hashable) -> None:
        votes = self._votes.pop(tile).flatten(1)
        totals = torch.stack([(votes * (votes - 1)).sum(1), votes.sum(1)])
        self._totals = totals if self._totals is None else self._totals + totals

    def compute_dice(self) -> dict[int, float]:
        """Return the score by channel, for the channels that any pass predicted."""
        totals = [] if self._totals is None else self._totals.T.tolist()
        return {
            channel: min(pair_count / ((self._pass_count - 1) * vote_count), 1.0)
            for channel, (pair_count, vote_count) in enumerate(totals)
            if vote_count
        }
