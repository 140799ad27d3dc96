"""Grouping of items into batches, and per-item host work in threads."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

THREAD_COUNT = min(max(os.cpu_count() or 1, 4), 8)


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of equal `keys` as groups, in the order of their first occurrence."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, in order. Only a function that releases the GIL gains from this."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(THREAD_COUNT, len(items))) as executor:
        return list(executor.map(function, items))
