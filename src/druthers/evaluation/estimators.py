"""Means and their intervals, from predictions for every prompt and labels for a random few.

This is prediction-powered inference with a tuned weight (PPI++, Angelopoulos et al. 2023): labels correct
the predictions' mean, so a poor judge costs width and never validity.
"""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np
import scipy  # which loads its slow parts only on first use

from druthers.evaluation.answers import Floats, Ints, known
from druthers.evaluation.results import Interval

FEWEST_LABELS = 3  # the mean and the weight each take a degree of freedom
PRIOR_LABELS = 10  # the weight starts at 1, as if this many labels had confirmed it
MAX_WEIGHT = 1.5
FEWEST_IN_COMMON = 15  # labelled prompts, to learn how two policies' residuals move together
ROUNDING = 1e-9


class Series(NamedTuple):
    """A quantity on each prompt, NaN where it is unknown."""

    labels: Floats
    predicted_labels: Floats  # for the labelled draws alone
    predictions: Floats  # for all draws

    def minus(self, other: Series) -> Series:
        return Series(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Estimate:
    """A mean, and each prompt's share of its error. Subtracting the shares keeps two means' covariance."""

    value: float
    from_prompts: Floats
    from_labels: Floats
    count: float  # the labelled prompts behind it, or what they are worth once weighted
    padding: float = 0  # variance that a difference adds to that of the shares
    # What `from_labels` would be with a residual of the usual size under every weight. A few heavy labels
    # that happen to fit well would otherwise pass for precision.
    usual: Floats | float = 0
    unseen: float = 0  # the share of the policy's answers that the data says nothing about

    @property
    def variance(self) -> float:
        observed = np.square(self.from_prompts + self.from_labels).sum()
        floor = np.square(self.from_prompts).sum() + np.square(self.usual).sum() if np.any(self.usual) else 0
        return float(max(observed, floor))

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(
            self.value - other.value,
            self.from_prompts - other.from_prompts,
            self.from_labels - other.from_labels,
            min(self.count, other.count),
            self.padding + other.padding,
            self.usual - other.usual,
            self.unseen + other.unseen,
        )


def tuned_weight(series: Series) -> float:
    """λ: the slope of labels on predictions, which minimises the residuals' variance."""
    labelled = known(series.labels)
    y, f = series.labels[labelled], series.predicted_labels[labelled]
    prior = PRIOR_LABELS * series.predictions[known(series.predictions)].var()
    if prior < ROUNDING**2 or np.ptp(y) < ROUNDING:
        return 0.0
    slope = ((y - y.mean()) @ (f - f.mean()) + prior) / (len(y) * f.var() + prior)
    return float(np.clip(slope, 0, MAX_WEIGHT))


def corrected_mean(series: Series, binary: bool, companion: Series | None = None) -> Estimate:
    """λ·mean(predictions) + mean(labels − λ·predictions).

    A `companion` is another policy, with many more labels. Where both are labelled, its residuals show
    whether those prompts happen to be easy or hard ones, and that luck is taken out.
    """
    weight, prompts, labelled = tuned_weight(series), known(series.predictions), known(series.labels)
    n, fitted, centre = int(labelled.sum()), 2, series.predictions[prompts].mean()
    residuals = series.labels - weight * (series.predicted_labels - centre)
    from_labels, all_equal = np.zeros(len(prompts)), np.ptp(series.labels[labelled]) < ROUNDING
    if companion is not None and not all_equal:
        helping = known(companion.labels) & prompts
        if helping.sum() >= 2 * n and (both := helping & labelled).sum() >= FEWEST_IN_COMMON:
            luck = companion.labels - tuned_weight(companion) * companion.predicted_labels
            luck = np.where(helping, luck - luck[helping].mean(), 0)
            slope = np.clip(
                np.cov(residuals[both], luck[both])[0, 1] / (luck[both].var(ddof=1) + ROUNDING), -1, 1
            )
            residuals, fitted = residuals - slope * luck, 3
            from_labels += slope * luck * both.sum() / (n * helping.sum())
    value = float(residuals[labelled].mean())
    from_labels[labelled] += (residuals[labelled] - value) / sqrt(n * (n - fitted))
    from_prompts = np.where(prompts, weight * (series.predictions - centre) / prompts.sum(), 0)
    padding = (binary or all_equal) / n**2  # a few such labels can hide a rare other outcome
    return Estimate(value, from_prompts, from_labels, n, float(padding))


def plain_mean(values: Floats) -> Estimate:
    """Of the values that are known."""
    return corrected_mean(Series(values, 0 * values, 0 * values), binary=False)


def clustered_mean(values: Floats, prompt: Ints) -> Estimate | None:
    """Of the known values, where those of one prompt may move together. None with too few prompts."""
    has = known(values)
    if (count := len(np.unique(prompt[has]))) < FEWEST_LABELS:
        return None
    mean = float(values[has].mean())
    shares = np.bincount(prompt[has], values[has] - mean, prompt.max() + 1) / has.sum()
    return Estimate(mean, np.zeros(len(shares)), shares * sqrt(count / (count - 1)), count)


def value_interval(estimate: Estimate, alpha: float) -> Interval:
    """For a mean in [0, 1]. The Wilson form stays in range and never collapses."""
    value, variance = min(max(estimate.value, 0.0), 1.0), estimate.variance
    spread = value * (1 - value)
    size = spread / variance if min(spread, sqrt(variance)) > ROUNDING else estimate.count
    k = quantile(estimate.count, alpha) ** 2 / size
    centre, half = (value + k / 2) / (1 + k), sqrt(k * spread + k**2 / 4) / (1 + k)
    low, high = min(max(centre - half, 0.0), value), max(min(centre + half, 1.0), value)
    return Interval(value, low * (1 - estimate.unseen), high + (1 - high) * estimate.unseen)


def difference_interval(estimate: Estimate, alpha: float) -> Interval:
    value = min(max(estimate.value, -1.0), 1.0)
    half = quantile(estimate.count, alpha) * sqrt(estimate.variance + estimate.padding) + estimate.unseen
    return Interval(value, max(value - half, -1.0), min(value + half, 1.0))


def quantile(count: float, alpha: float) -> float:
    return float(-scipy.special.stdtrit(count - 2, alpha / 2))
