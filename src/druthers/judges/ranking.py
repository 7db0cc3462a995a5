"""From verdicts on every pair of a prompt's answers to scores that contradict none of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Ranking(NamedTuple):
    scores: Floats  # NaN for an answer that was left out
    in_cycle: NDArray[np.bool_]  # [answers, answers]


def rank(verdicts: Floats) -> Ranking:
    """`verdicts[i, j]` is 1 if i beat j, −1 if it lost, 0 for a tie and NaN if the verdict is missing.

    An answer's score counts those that it beats, directly or through others, less those that beat it. So a
    winner scores above its loser, and answers in a cycle score alike. A missing verdict must not act as a
    tie, so the answers that lack the most are left out until none is missing.
    """
    kept = np.ones(len(verdicts), bool)
    while (lacking := (np.isnan(verdicts) & kept).sum(1) * kept).any():
        kept[lacking.argmax()] = False
    beats = (verdicts > 0) & kept & kept[:, None]
    for through in range(len(beats)):
        beats |= beats[:, [through]] & beats[through]
    if kept.sum() < 2:
        return Ranking(np.full(len(kept), np.nan), beats)
    scores = 0.5 + (beats.sum(1) - beats.sum(0)) / (2 * (kept.sum() - 1))
    return Ranking(np.where(kept, scores, np.nan), beats & beats.T)
