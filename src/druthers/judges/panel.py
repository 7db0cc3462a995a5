"""Combining judges' votes, with weights learned from labels or without any."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

FEWEST_LABELS = 10
PRIOR_SPREAD = 0.5  # of a weight, in log-odds for a full vote
NEARLY_AS_STEADY = 0.05


class Votes(NamedTuple):
    """`leans` is [pairs, judges, 2], with `a` shown first and then `b`.

    A lean runs from 1 for `a` to −1 for `b`, and is NaN where there is none. A judge that is not `ordered`
    scores each answer alone, and has the same lean twice.
    """

    judges: list[str]
    leans: Floats
    ordered: NDArray[np.bool_]

    @property
    def means(self) -> Floats:
        """[pairs, judges]. A verdict that is missing abstains."""
        means: Floats = np.nan_to_num(self.leans).mean(2)
        return means

    def of(self, pairs: NDArray[np.bool_]) -> Votes:
        return self._replace(leans=self.leans[pairs])

    def beside(self, other: Votes) -> Votes:
        """Other judges' votes on the same pairs."""
        leans = np.concatenate([self.leans, other.leans], 1)
        return Votes(self.judges + other.judges, leans, np.concatenate([self.ordered, other.ordered]))


def learned_weights(votes: Votes, labels: Floats) -> Floats:
    """Logistic regression of labels (±1) on the votes, with a normal prior and no intercept.

    A weight may be negative: a judge that falls for the same answers as the best one shows when to doubt it.
    """
    sizes = np.abs(np.nan_to_num(votes.leans))
    usual = sizes.sum((0, 2)) / np.maximum((sizes > 0).sum((0, 2)), 1)
    usual[usual == 0] = 1  # so that the prior treats fine scores and whole votes alike
    agreeing, weights = votes.means / usual * labels[:, None], np.zeros(len(usual))
    for _ in range(100):
        wrong = (1 - np.tanh(agreeing @ weights / 2)) / 2
        curvature = (agreeing.T * wrong * (1 - wrong)) @ agreeing + np.eye(len(usual)) / PRIOR_SPREAD**2
        step = np.linalg.solve(curvature, agreeing.T @ wrong - weights / PRIOR_SPREAD**2)
        weights += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    scaled: Floats = weights / usual
    return scaled


def verdicts(votes: Votes, weights: Floats | None) -> Floats:
    """1 for `a`, −1 for `b` and 0 for neither. Without weights, the deciding judges must not disagree."""
    if weights is not None:
        return sign(votes.means @ weights)
    sides = sign(votes.means[:, deciding(votes)])
    unopposed: Floats = sides.max(1).clip(min=0) + sides.min(1).clip(max=0)
    return unopposed


def deciding(votes: Votes) -> NDArray[np.bool_]:
    """With no labels, a judge that contradicts itself when the order is swapped is known to be poor."""
    both = ~np.isnan(votes.leans).any(2)
    first, second = np.moveaxis(sign(votes.leans), 2, 0)
    steadiness = (both & (first == second)).sum(0) / np.maximum(both.sum(0), 1)
    steady: NDArray[np.bool_] = steadiness >= steadiness[votes.ordered].max(initial=0) - NEARLY_AS_STEADY
    return steady | ~votes.ordered


def combined_scores(scores: Floats, weights: Floats | None) -> Floats:
    """[answers, judges] → [answers]. Without weights an answer must satisfy every judge."""
    if weights is None:
        return np.asarray(scores.min(1))
    return np.asarray((0.5 + (scores - 0.5) @ weights / np.abs(weights).sum()).clip(0, 1).round(9))


def disagreement(votes: Votes) -> Floats:
    """For each pair, from 0 to 1 for an even split of all the verdicts."""
    sides = sign(np.nan_to_num(votes.leans))
    return np.asarray(np.minimum((sides > 0).sum((1, 2)), (sides < 0).sum((1, 2))) / len(votes.judges))


def sign(leans: Floats) -> Floats:
    """Rounding is no preference."""
    return np.sign(leans.round(9))
