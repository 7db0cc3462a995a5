"""pass^k: the probability that k attempts at one task all pass (Yao et al. 2024).

For a task with c passes among n labeled draws, C(c, k) / C(n, k) estimates it without bias.
"""

import numpy as np
import scipy

from druthers.evaluation.answers import Answers, Floats, known
from druthers.evaluation.estimators import FEWEST_LABELS, difference_interval, plain_mean, value_interval
from druthers.evaluation.results import Evaluation
from druthers.evaluation.study import Study

PASS_PREFIX = "pass^"
MAX_ATTEMPTS = 8
# Of a policy's labeled prompts, with k labeled draws. Identical draws share a label, so a minority that has
# more labels than the rest is no random sample.
MIN_COVERAGE = 0.9


def add_pass_rates(study: Study, answers: Answers, evaluation: Evaluation) -> None:
    """Add `pass^k` to the metrics and changes of each policy that has random pass/fail labels of its own."""
    rates = {
        name: compute_pass_rates(answers, answers.policies.index(name))
        for name, value in evaluation.policies.items()
        if name in study.policies and value.basis == "own_labels" and answers.binary
    }
    alpha = 1 - study.confidence
    for name, policy_rates in rates.items():
        profile = study.policies[name]
        for attempts, values in policy_rates.items():
            profile.metrics[f"{PASS_PREFIX}{attempts}"] = value_interval(plain_mean(values), alpha)
            baseline_values = rates.get(study.baseline, {}).get(attempts)
            if name != study.baseline and baseline_values is not None:
                differences = values - baseline_values
                if known(differences).sum() >= FEWEST_LABELS:
                    profile.changes[f"{PASS_PREFIX}{attempts}"] = difference_interval(
                        plain_mean(differences), alpha
                    )


def compute_pass_rates(answers: Answers, policy: int) -> dict[int, Floats]:
    """For each k that the draws allow, each prompt's estimate, or NaN."""
    rows = answers.rows(policy, answers.labelled)
    draw_counts, pass_counts = answers.prompt_totals(rows), answers.prompt_totals(rows, answers.label[rows])
    rates = {}
    for attempts in range(1, MAX_ATTEMPTS + 1):
        has_enough_draws = draw_counts >= attempts
        if has_enough_draws.sum() < max(FEWEST_LABELS, MIN_COVERAGE * np.count_nonzero(draw_counts)):
            break
        subset_counts = np.where(has_enough_draws, scipy.special.comb(draw_counts, attempts), np.nan)
        rates[attempts] = scipy.special.comb(pass_counts, attempts) / subset_counts
    return rates
