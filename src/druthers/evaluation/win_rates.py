"""How often a policy would beat the baseline at equal length (after Dubois et al. 2024)."""

import numpy as np
import scipy  # which loads its slow parts only on first use

from druthers.evaluation.answers import Floats
from druthers.evaluation.estimators import quantile
from druthers.evaluation.results import Interval

FEWEST_PROMPTS = 20
LEAST_OVERLAP = 0.2
RIDGE = 0.01  # keeps the fit finite when one side always wins


def length_controlled(wins: Floats, longer_by: Floats, alpha: float) -> Interval | str:
    """A logistic fit of the wins on tanh(length difference / its deviation), read at no difference.

    Where one side is nearly always the longer, that would be a guess, and the reason is returned instead.
    """
    if len(wins) < FEWEST_PROMPTS:
        return f"it would need judge scores of both policies on {FEWEST_PROMPTS} prompts"
    longer, shorter = np.mean(longer_by > 0), np.mean(longer_by < 0)
    if max(longer, shorter) > 1 - LEAST_OVERLAP:
        side = "longer" if longer > shorter else "shorter"
        return (
            f"it would need like lengths, and its answer is {side} on {max(longer, shorter):.0%} of prompts"
        )
    design = np.stack([np.ones(len(wins)), np.tanh(longer_by / (longer_by.std() or 1))], 1)
    weights = np.zeros(2)
    for _ in range(50):
        chance = scipy.special.expit(design @ weights)
        inverse = np.linalg.inv((design.T * chance * (1 - chance)) @ design + RIDGE * np.eye(2))
        weights += (inverse @ (design.T @ (wins - chance) - RIDGE * weights)).clip(-2, 2)
    # The sandwich allows for ties and graded wins. The second term is one more win and loss, as a floor.
    errors = np.square((design * (wins - chance)[:, None]) @ inverse[0]).sum() + inverse[0, 0] ** 2 / 2
    half = quantile(len(wins), alpha) * np.sqrt(errors)
    return Interval(*scipy.special.expit(weights[0] + np.array([0, -half, half])).tolist())
