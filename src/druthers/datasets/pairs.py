"""Forming preference pairs among rivals, in time that follows the pairs kept and not the rivals squared."""

from collections import defaultdict

import numpy as np

from druthers.keys import Column, mixed, ranks, starts_of
from druthers.readers.columns import SCORE_UNITS, Table, sort_key
from druthers.readers.scores import tidy

SOURCES = ("crossrun", "revision", "correction")
CROSSRUN, REVISION, CORRECTION = range(3)
PAIR = np.dtype([("chosen", "i4"), ("rejected", "i4"), ("gap", "f8"), ("source", "u1")], align=True)


class Rivals:
    """Scored rows in groups, of which any two at least `min_delta` apart make a pair."""

    def __init__(self, groups: Column, scores: Column, min_delta: float, most: int | None = None) -> None:
        # One sorted key for group and score lets a single search find each row's first beaten rival.
        keys = sort_key(groups, scores)
        self._order = np.argsort(keys, kind="stable")
        keys, groups = keys[self._order], groups[self._order]
        self._ends = np.cumsum(np.bincount(groups))[groups]
        self.beaten = self._ends - np.searchsorted(keys, keys + max(1, round(min_delta * SCORE_UNITS)))
        if most is not None:
            # The r-th best over the w-th worst has r × w pairs at least as wide as itself.
            self.beaten = np.minimum(self.beaten, min(most, 2**62) // (ranks(groups) + 1))

    def pairs(self) -> tuple[Column, Column]:
        """The better rows and the worse. With `most`, they include each group's `most` widest pairs."""
        better = np.repeat(np.arange(len(self.beaten)), self.beaten)
        return self._order[better], self._order[self._ends[better] - 1 - ranks(better)]


def pair_table(chosen: Column, rejected: Column, gaps: Column | float, sources: Column | int) -> Table:
    pairs = np.zeros(len(chosen), PAIR)
    pairs["chosen"], pairs["rejected"], pairs["source"] = chosen, rejected, sources
    pairs["gap"] = tidy(np.asarray(gaps))
    return pairs


def share_a_run(better: Column, worse: Column, answers: Column, runs: Column) -> Column:
    """Whether one run gave both answers. `answers` and `runs` describe each round, in the log's order."""

    def unordered(one: Column, other: Column) -> Column:
        return mixed(np.minimum(one, other), np.maximum(one, other))

    together, rows, apart = [np.zeros(0, np.uint64)], np.flatnonzero(~starts_of(runs)), 1
    while len(rows):
        later, earlier = answers[rows], answers[rows - apart]
        together.append(unordered(later, earlier))
        apart += 1
        rows = rows[(rows >= apart) & (runs[rows - apart] == runs[rows])]
    revised = np.zeros(len(answers), bool)
    in_longer_run = np.bincount(runs)[runs] > 1
    revised[answers[in_longer_run]] = True
    shared: Column = revised[better] & revised[worse]
    shared[shared] = np.isin(unordered(better[shared], worse[shared]), np.concatenate(together))
    return shared


def reversed_elsewhere(
    better: Column, worse: Column, texts: Column, judges: Column, scores: Column
) -> Column:
    """Whether another judge saw both texts and ranked them the other way. The last three are per answer."""
    shared = np.bincount(texts)[texts] > 1
    verdicts: dict[int, dict[int, float]] = defaultdict(dict)
    for text, judge, score in zip(
        *(column[shared].tolist() for column in (texts, judges, scores)), strict=True
    ):
        verdicts[text][judge] = score
    found = np.zeros(len(better), bool)
    doubted = np.flatnonzero(shared[better] & shared[worse])
    sides = zip(texts[better[doubted]].tolist(), texts[worse[doubted]].tolist(), strict=True)
    found[doubted] = [
        any(score < verdicts[rejected].get(judge, 0) for judge, score in verdicts[chosen].items())
        for chosen, rejected in sides
    ]
    return found


def length_balanced(lengths: Column) -> Column:
    """Which pairs stay, so that the longer answer wins as often as it loses. The most lopsided go first."""
    lead = np.log(lengths[0] / lengths[1])
    excess = int(np.sign(lead).sum())
    stays = np.ones(len(lead), bool)
    stays[np.argsort(-np.sign(excess) * lead, kind="stable")[: abs(excess)]] = False
    return stays
