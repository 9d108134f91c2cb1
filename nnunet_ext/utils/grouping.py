"""Grouping of items by several keys."""

from collections.abc import Hashable, Sequence

Grouping = tuple[int, ...]
"""The group of each item, numbered from 0 in order of appearance, so that equal groupings are equal tuples."""


def group_by_keys(*key_lists: Sequence[Hashable]) -> Grouping:
    """Join the items that have equal keys in any of ``key_lists``, by union-find. None equals no other key."""
    parents = list(range(len(key_lists[0])))

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]  # path compression
            item = parents[item]
        return item

    for keys in key_lists:
        first_items: dict[Hashable, int] = {}
        for item, key in enumerate(keys):
            if key is not None:
                parents[find_root(item)] = find_root(first_items.setdefault(key, item))
    groups: dict[int, int] = {}
    return tuple(groups.setdefault(find_root(item), len(groups)) for item in range(len(parents)))
