"""Columns of 64-bit keys, which stand for texts and names that are too many to hold or compare."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Column = NDArray[Any]


class Names(dict[Any, int]):
    """Hashes that stand for labels in a column. Every process gives a label the same one."""

    def __missing__(self, label: Hashable) -> int:
        self[label] = code = xxh3_64_intdigest(repr(label).encode())
        return code

    def labels(self) -> dict[int, Any]:
        return {code: label for label, code in self.items()}


class Numbering(NamedTuple):
    number: Column  # of each row's key, in order of first appearance
    first: Column  # the first row of each number


def numbered(*columns: Column) -> Numbering:
    """Rows that are equal in all these columns share a number."""
    keys = mixed(*columns)
    # Neighbours are often equal, and only the first of each stretch needs sorting.
    leads = np.flatnonzero(stretch := starts_of(keys))
    order = np.argsort(keys := keys[leads])
    fresh = starts_of(keys[order])
    first = np.minimum.reduceat(order, np.flatnonzero(fresh))
    is_first = np.zeros(len(keys), bool)
    is_first[first] = True
    number = np.empty(len(keys), np.int64)
    number[order] = (np.cumsum(is_first) - 1)[first][np.cumsum(fresh) - 1]
    return Numbering(number[np.cumsum(stretch) - 1], leads[is_first])


def mixed(*columns: Column) -> Column:
    """One 64-bit key for each row of these columns."""
    keys = columns[0].astype(np.uint64)
    for column in columns[1:]:
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0xBF58476D1CE4E5B9)
        keys += column.astype(np.uint64)
    return keys


def look_up(distinct: Column, keys: Column) -> tuple[Column, Column]:
    """Each key's position among the sorted `distinct` ones, and whether it is really there."""
    found = distinct.searchsorted(keys).clip(max=len(distinct) - 1)
    return found, distinct[found] == keys


def starts_of(keys: Column) -> Column:
    """Whether each row begins a stretch of equal keys."""
    fresh = np.ones(len(keys), bool)
    fresh[1:] = keys[1:] != keys[:-1]
    return fresh


def ranks(keys: Column) -> Column:
    """Each row's position in its stretch of equal keys."""
    positions = np.arange(len(keys))
    return positions - np.maximum.accumulate(np.where(starts_of(keys), positions, 0))
