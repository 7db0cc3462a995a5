"""Many sequences as one unpadded row, in which every shared prefix stands once.

In a causal model a token's state depends only on the tokens before it. So a prompt shared by a
group's responses, a system prompt shared by groups, and even the words with which two responses
both begin, need computing only once. The row is that prefix tree, laid out depth first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from druthers.models.chat import Tokens


@dataclass
class Branch:
    """The tokens that one sequence adds to the row."""

    path: Tensor  # row index of each token of the whole sequence
    shared: int  # how many of them an earlier branch laid down
    offset: int  # the row index at which the rest begin


class Branches(list[Branch]):
    @cached_property
    def end_to_end(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """All the paths joined, the bounds of each branch's own tokens and of its path, and their longest."""
        paths, whole = torch.cat([each.path for each in self]), [len(each.path) for each in self]
        own = [len(each.path) - each.shared for each in self]
        bounds = paths.new_tensor([[0, *accumulate(own)], [0, *accumulate(whole)]], dtype=torch.int32)
        return paths, bounds[0], bounds[1], max(own), max(whole)


@dataclass
class PackedRow:
    ids: Tensor
    positions: Tensor
    branches: Branches
    states: Tensor  # for each token to score, the row index of the state that predicts it
    targets: Tensor  # and its id
    paths: list[list[int]]  # for each sequence, the row index of each of its tokens
    scored: Tensor  # the sequences' targets end to end, in the order given, as indices into `targets`


def full_row(device: torch.device) -> int:
    """Short sequences share a row up to this length, at which matrix products are already at full speed."""
    return 16384 if device.type == "cuda" else 768


def row_length(sequences: Sequence[Tokens]) -> int:
    return sum(len(sequences[index].ids) - shared for index, shared in _tree_order(sequences))


def fill_rows(sequences: Iterable[Tokens], limit: Callable[[Tokens], int]) -> list[list[Tokens]]:
    """Sorting brings sequences with one prompt together. One that is over the limit has a row to itself."""
    rows: list[list[Tokens]] = []
    ordered, length = sorted(sequences), 0
    for index, shared in _tree_order(ordered):
        sequence = ordered[index]
        length += len(sequence.ids) - shared
        if rows and length <= limit(sequence):
            rows[-1].append(sequence)
        else:
            rows.append([sequence])
            length = len(sequence.ids)
    return rows


def pack(sequences: Sequence[Tokens], device: torch.device) -> PackedRow:
    ids: list[int] = []
    positions: list[int] = []
    parents: list[int] = []
    forks, path = [], list[int]()
    paths = [path] * len(sequences)
    for index, shared in _tree_order(sequences):
        sequence = sequences[index]
        path = path[:shared] + list(range(len(ids), len(ids) + len(sequence.ids) - shared))
        ids += sequence.ids[shared:]
        paths[index] = path
        positions += range(shared, len(path))
        parents += [0, *path][shared:-1]
        if shared < len(path):
            forks.append((index, shared))
    responses = [
        np.array(each.select_targets(path), np.int64) for path, each in zip(paths, sequences, strict=True)
    ]
    nodes, scored = np.unique(np.concatenate(responses), return_inverse=True)
    parts: list[Any] = [ids, positions, np.take(parents, nodes), np.take(ids, nodes), scored, *paths]
    moved = torch.from_numpy(np.concatenate(parts)).to(device).split(list(map(len, parts)))  # in one copy
    branches = Branches(Branch(moved[5 + index], shared, paths[index][shared]) for index, shared in forks)
    return PackedRow(moved[0], moved[1], branches, moved[2], moved[3], paths, moved[4])


def _tree_order(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each sequence's index and shared length. Once sorted, it shares the most with the one before it."""
    previous: tuple[int, ...] = ()
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].ids):
        yield index, len(commonprefix([previous, sequences[index].ids]))
        previous = sequences[index].ids
