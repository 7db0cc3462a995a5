"""What the judge and the logs are worth. These explain an estimate and never change it."""

from math import ceil

import numpy as np

from druthers.evaluation.answers import Answers, known
from druthers.evaluation.calibration import SharedCalibration
from druthers.evaluation.estimators import ROUNDING, Estimate, difference_interval, plain_mean, tuned_weight
from druthers.evaluation.footing import logged_weights
from druthers.evaluation.policies import LABELS_FOR_A_VERDICT, Policies
from druthers.evaluation.results import Band, Interval, JudgeUse, Overlap

BANDS = 10
HEAVIEST = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def calibration_bands(answers: Answers, policy: int) -> list[Band]:
    rows = answers.rows(policy, answers.scored & answers.has_judge)
    band = (answers.score[rows] * BANDS + ROUNDING).astype(int).clip(max=BANDS - 1)
    labelled, bands = answers.labelled[rows], []
    for n, count in enumerate(np.bincount(band).tolist()):
        if count:
            inside = rows[labelled & (band == n)]
            score, label = (
                float(each[inside].mean()) if len(inside) else None for each in (answers.score, answers.label)
            )
            bands.append(
                Band(n / BANDS, (n + 1) / BANDS, count, len(np.unique(answers.prompt[inside])), score, label)
            )
    return bands


def outside_labelled_range(answers: Answers, policy: int) -> float | None:
    scores, labelled = answers.score[answers.rows(policy, answers.scored)], answers.score[answers.labelled]
    if not (answers.has_judge and len(scores) and len(labelled)):
        return None
    return float(np.mean((scores < labelled.min()) | (scores > labelled.max())))


def judge_use(policies: Policies, policy: int, estimate: Estimate | None) -> JudgeUse | None:
    has_enough_labels = policies.random_labels[policy].sum() >= LABELS_FOR_A_VERDICT
    if estimate is None or not (has_enough_labels and policies.answers.has_judge):
        return None
    series = policies.series(policy, policies.answers.scored)
    labelled, prompts, weight = known(series.labels), known(series.predictions), tuned_weight(series)
    labels = series.labels[labelled]
    if np.ptp(labels) < ROUNDING:
        return None
    left = (labels - weight * series.predicted_labels[labelled]).var(ddof=2)
    spread = left + weight**2 * series.predictions[prompts].var()  # steadier than that of the few labels
    effective = spread / max(estimate.variance, spread / prompts.sum())
    return JudgeUse(float(max(0, 1 - left / labels.var(ddof=2))), float(effective))


def overlap(policies: Policies, target: int) -> Overlap | None:
    answers = policies.answers
    if target not in answers.log_ratios:
        return None
    weights = logged_weights(answers, target, policies.answered[target][answers.prompt])
    if not weights.prompts:
        return None
    held = np.sort(weights.by_prompt)[::-1].cumsum()
    counts = sorted({ceil(share * weights.prompts) for share in HEAVIEST})
    return Overlap(
        rows=len(weights.rows),
        skipped_rows=int((answers.logged & ~known(answers.log_ratios[target])).sum()),
        prompts=weights.prompts,
        effective_size=weights.effective_size,
        effective_labels=min(weights.labelled.effective_size, weights.effective_size),
        mean_weight=weights.mean_weight,
        unseen=weights.unseen,
        heaviest=[(count / weights.prompts, min(float(held[count - 1]), 1.0)) for count in counts],
    )


def judge_favour(policies: Policies, rivals: list[int], baseline: int, alpha: float) -> dict[int, Interval]:
    """How much lower each rival's labels are than the baseline's, for the same judge score."""
    answers, enough = policies.answers, policies.random_labels.sum(1) >= LABELS_FOR_A_VERDICT
    if not (answers.has_judge and enough[baseline] and enough[rivals].any()):
        return {}
    residuals = SharedCalibration(answers, policies.features[:2]).residuals  # blind to length
    by_prompt = answers.cell_means(residuals, answers.labelled)
    return {
        rival: difference_interval(plain_mean(by_prompt[baseline]) - plain_mean(by_prompt[rival]), alpha)
        for rival in rivals
        if enough[rival]
    }
