"""What each policy's estimate can rest on, which decides its estimator or refuses it."""

from typing import NamedTuple

import numpy as np

from druthers.evaluation.answers import Answers, Mask, known
from druthers.evaluation.estimators import FEWEST_LABELS
from druthers.evaluation.results import Basis, Mode
from druthers.evaluation.weights import Weights

# Random labels' mean judge score is this many standard errors from the rest once in 16,000 evaluations.
NOT_RANDOM = 4.0
# A stray label or two at an extreme does not make a calibration hold there.
CENTRAL_RANGE = (0.05, 0.95)
LEAST_COMPLETE = 0.5  # of the logged rows, with both log-probabilities


class Footing(NamedTuple):
    basis: Basis
    estimator: Mode = "direct"
    note: str = ""
    refused: bool = False


def find_footing(answers: Answers, policy: int) -> Footing:
    """Its own random labels if it has them, else reweighted logs, else a borrowed calibration."""
    name, scores = answers.policies[policy], answers.scores[policy][known(answers.scores[policy])]
    any_labels = bool(known(answers.labels).sum(1).max() >= FEWEST_LABELS)
    basis: Basis = "borrowed" if any_labels else "judge_only"
    if not len(scores):
        if fault := _weights_fault(answers, policy, any_labels):
            remedy = "Sample and judge fresh answers from it"
            return Footing(basis, "ips", f"The logs cannot speak for {name}: {fault}. {remedy}.", True)
        rests_on = "labels" if any_labels else "judge scores, which no labels have checked,"
        return Footing(basis, "ips", f"For {name}, the {rests_on} of the logged answers are reweighted.")
    if len(scores) < FEWEST_LABELS:
        return Footing(basis, note=f"{name} has under {FEWEST_LABELS} scored prompts.", refused=True)
    if not answers.has_judge and (why := _labels_fault(answers, policy)):
        return Footing(basis, note=f"{why}, and there is no judge score.", refused=True)
    if not any_labels:
        return Footing(basis, note="This is the judge's mean, which no labels have checked.")
    if not (why := _labels_fault(answers, policy)):
        return Footing("own_labels")
    if not answers.one_judge:
        return Footing(basis, note=f"{why}, and the rows do not share one judge.", refused=True)
    low, high = np.quantile(answers.scores[known(answers.labels)], CENTRAL_RANGE)
    if (outside := np.mean((scores < low) | (scores > high))) > 0.5:
        span = f"{outside:.0%} of its judge scores lie outside the labelled range, {low:.2f} to {high:.2f}"
        return Footing(basis, note=f"{why}, and {span}.", refused=True)
    note = f"{why}, so this holds only if the judge treats all answers alike."
    if policy not in answers.log_ratios:
        return Footing(basis, note=note)
    if fault := _weights_fault(answers, policy, any_labels):
        return Footing(basis, note=f"{note} The logs cannot check that: {fault}.")
    return Footing(basis, "dr", f"{why}, so the reweighted labels of the logs correct it.")


def complete_share(answers: Answers, target: int) -> float:
    return float(known(answers.log_ratios[target]).sum() / answers.logged.sum())


def answered(answers: Answers, policy: int) -> Mask:
    """The prompts with a scored answer of the policy or, if it has none, one that can be reweighted."""
    if (prompts := known(answers.scores[policy])).any():
        return prompts
    return answers.prompts_with(known(answers.log_ratios[policy]) & answers.scored)


def logged_weights(answers: Answers, target: int, within: Mask) -> Weights:
    log_ratios = answers.log_ratios[target]
    return Weights(answers, np.flatnonzero(known(log_ratios) & answers.scored & within), log_ratios)


def _weights_fault(answers: Answers, target: int, needs_labels: bool) -> str:
    if (share := complete_share(answers, target)) < LEAST_COMPLETE:
        return f"only {share:.0%} of the logged rows have its log-probability, which `druthers logprobs` adds"
    return logged_weights(answers, target, answered(answers, target)[answers.prompt]).fault(needs_labels)


def _labels_fault(answers: Answers, policy: int) -> str:
    name, by_prompt = answers.policies[policy], answers.scores[policy]
    scores, labelled = by_prompt[known(by_prompt)], by_prompt[known(answers.labels[policy])]
    if len(labelled) < FEWEST_LABELS:
        return f"{name} has too few labels of its own"
    error = scores.std(ddof=1) * np.sqrt(1 / len(labelled) - 1 / len(scores))
    if abs(labelled.mean() - scores.mean()) <= NOT_RANDOM * error + 1e-9:
        return ""
    means = f"their mean judge score is {labelled.mean():.2f}, against {scores.mean():.2f}"
    return f"The labelled answers of {name} are not a random sample ({means})"
