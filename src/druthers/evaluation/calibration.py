"""Predicting labels from judge scores and lengths, by ridge regression.

Features are the score, its rank and the length, which lets the fit undo a judge's taste for long answers.
A labelled prompt is predicted by a fit that leaves it out, so that its residual is an honest one.
"""

from typing import NamedTuple

import numpy as np

from druthers.evaluation.answers import Answers, Floats, Ints, Mask, known
from druthers.evaluation.estimators import Estimate
from druthers.evaluation.weights import Weights

# On unit-variance features: score, rank, length, and the other policies' score and length on that prompt.
PENALTIES = (2.0, 10, 10, 30, 30)


def answer_features(answers: Answers) -> Floats:
    """[3, answers]: score, mid-rank and length. All are 0 where the judge failed."""
    features, scored = np.zeros((3, len(answers.score))), answers.scored
    _, level, counts = np.unique(answers.score[scored], return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2) / counts.sum()
    for row, values in zip(
        features, (answers.score[scored], ranks[level], answers.length[scored]), strict=True
    ):
        row[scored] = values
    return features


def predict_labels(answers: Answers, features: Floats, labelled: Mask) -> Floats:
    """A prediction for every answer, with shared slopes and an intercept per policy."""
    x = np.concatenate([features, *(_others(answers, each)[None] for each in features[::2])])
    for policy in range(len(answers.policies)):
        if len(rows := answers.rows(policy, answers.scored)):
            x[:, rows] -= x[:, rows].mean(1, keepdims=True)
    x = _unit_variance(x, answers.scored)
    cells = _labelled_cells(answers, x, labelled)
    counts = cells.used.sum(1)[:, None, None]
    mean_x, mean_y = (each.sum(1, keepdims=True) / counts.clip(1) for each in (cells.x, cells.y[..., None]))
    dx, dy = (cells.x - mean_x) * cells.used[..., None], (cells.y - mean_y[..., 0]) * cells.used
    # Taking one row out of a centred sum of products of n rows removes n/(n − 1) times its own product.
    fit = _ridge(dx, dy, PENALTIES, counts / (counts - 1).clip(1))
    intercepts = mean_y.ravel() - mean_x[:, 0] @ fit.coefficients
    predictions: Floats = np.clip(intercepts[answers.policy] + _held_out(answers, x, cells, fit), 0, 1)
    return predictions


class SharedCalibration:
    """One fit on all the labels that exist, with nothing in it that tells the policies apart."""

    def __init__(self, answers: Answers, features: Floats) -> None:
        self._answers = answers
        self._x = np.concatenate([np.ones((1, features.shape[1])), _unit_variance(features, answers.scored)])
        self._cells = cells = _labelled_cells(answers, self._x, answers.labelled)
        fit = _ridge(cells.x, cells.y, (0, *PENALTIES[: len(features)]))
        self._predictions = fit.coefficients @ self._x
        self.residuals = answers.label - _held_out(answers, self._x, cells, fit)
        errors = cells.y - np.einsum("kia,ia->ki", cells.x, fit.without)
        # How far each labelled prompt moves the coefficients.
        self._influence = np.linalg.solve(fit.gram, np.einsum("kia,ki->ai", cells.x, errors))

    def mean(self, drawn: Weights, logs: Weights | None = None) -> Estimate:
        """The mean prediction for the `drawn` answers, plus the mean residual of the labelled `logs`.

        IPS draws and checks logged answers. DR draws fresh ones and checks logged ones, so it is right if
        either the weights or the calibration are. With no logs, the calibration is simply borrowed.
        """
        value, from_prompts = drawn.mean(self._predictions)
        unchecked, from_labels = self._x[:, drawn.rows] @ drawn.shares, np.zeros(len(from_prompts))
        if logs is None:
            from_labels[self._cells.prompts] = unchecked @ self._influence
            # No label shows that the calibration's error cancels in a difference, so both sides bear it.
            padding = 2 * float(from_labels @ from_labels)
            return Estimate(value, from_prompts, from_labels, len(self._cells.prompts), padding)
        checked = logs.labelled
        correction, from_labels = checked.mean(self.residuals)
        unchecked -= self._x[:, checked.rows] @ checked.shares
        from_labels[self._cells.prompts] += unchecked @ self._influence
        by_prompt = self._answers.prompt_means(checked.rows, self.residuals)
        usual = checked.by_prompt * by_prompt[known(by_prompt)].std(ddof=1) * logs.missed_by_labels
        return Estimate(value + correction, from_prompts, from_labels, checked.effective_size, usual=usual)


class _Cells(NamedTuple):
    """The means of the labelled draws, as [policies, labelled prompts], and 0 where there are none."""

    prompts: Ints
    used: Mask
    x: Floats  # with the features last
    y: Floats


class _Fit(NamedTuple):
    gram: Floats
    coefficients: Floats
    without: Floats  # the coefficients without each labelled prompt


def _labelled_cells(answers: Answers, x: Floats, labelled: Mask) -> _Cells:
    rows = np.flatnonzero(labelled)
    prompts, column = np.unique(answers.prompt[rows], return_inverse=True)
    cells, shape = answers.policy[rows] * len(prompts) + column, (len(answers.policies), len(prompts))
    counts, y, *features = (
        np.bincount(cells, values, shape[0] * shape[1]).reshape(shape)
        for values in (None, answers.label[rows], *x[:, rows])
    )
    return _Cells(prompts, counts > 0, np.stack(features, -1) / counts.clip(1)[..., None], y / counts.clip(1))


def _ridge(x: Floats, y: Floats, penalties: tuple[float, ...], leaving: Floats | float = 1) -> _Fit:
    gram, moment = np.einsum("kia,kib->ab", x, x) + np.diag(penalties), np.einsum("kia,ki->a", x, y)
    without = np.linalg.solve(
        gram - np.einsum("kia,kib->iab", leaving * x, x),
        (moment - np.einsum("kia,ki->ia", leaving * x, y))[..., None],
    )
    return _Fit(gram, np.linalg.solve(gram, moment), without[..., 0])


def _held_out(answers: Answers, x: Floats, cells: _Cells, fit: _Fit) -> Floats:
    column = np.full(answers.prompts, -1)
    column[cells.prompts] = np.arange(len(cells.prompts))
    predictions: Floats = fit.coefficients @ x
    rows = np.flatnonzero(column[answers.prompt] >= 0)
    columns = column[answers.prompt[rows]]
    predictions[rows] = np.einsum("ai,ia->i", x[:, rows], fit.without[columns])
    return predictions


def _others(answers: Answers, values: Floats) -> Floats:
    """For each answer, how far the other policies' answers to its prompt lie from their own means."""
    means = answers.cell_means(values, answers.scored)
    there, means = known(means), np.nan_to_num(means)
    own = (means - means.sum(1, keepdims=True) / there.sum(1, keepdims=True).clip(1)) * there
    others: Floats = (own.sum(0) - own) / (there.sum(0) - there).clip(1)
    return others[answers.policy, answers.prompt]


def _unit_variance(features: Floats, scored: Mask) -> Floats:
    spread = features.std(1, keepdims=True, where=scored)
    scaled: Floats = features / np.where(spread > 1e-9, spread, np.inf)
    return scaled
