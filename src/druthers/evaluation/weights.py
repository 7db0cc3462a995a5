"""Importance weights, which make logged answers stand for another policy's, and when they cannot."""

from functools import cached_property
from math import exp, sqrt

import numpy as np

from druthers.evaluation.answers import Answers, Floats, Ints

# Below this effective size, simulated intervals fall short of their coverage. It is the count that
# matters: even the same model, served twice, keeps only a fifth of its logs through noise alone.
LEAST_EFFECTIVE_SIZE = 100
LEAST_EFFECTIVE_LABELS = 8
MOST_UNSEEN = 0.5


class Weights:
    """Self-normalised weights on some answers. Without log-ratios, every prompt counts alike.

    They are not smoothed, which would only pull the answer towards the policy that wrote the logs.
    """

    def __init__(self, answers: Answers, rows: Ints, log_ratios: Floats | None = None) -> None:
        self._answers, self._log_ratios, self.rows = answers, log_ratios, rows
        draws = answers.prompt_totals(rows)
        self.prompts = int(np.count_nonzero(draws))
        logs = np.zeros(len(rows)) if log_ratios is None else log_ratios[rows]
        self._peak = float(logs.max(initial=-np.inf))
        weights = np.exp(logs - self._peak) / draws[answers.prompt[rows]]
        self._total = float(weights.sum())
        self.shares: Floats = weights / self._total
        self.by_prompt = answers.prompt_totals(rows, self.shares)

    @cached_property
    def labelled(self) -> Weights:
        """Those with a label. Their weights multiply only residuals, so they are capped at √n."""
        rows = self.rows[self._answers.labelled[self.rows]]
        if self._log_ratios is None or not len(rows):
            return Weights(self._answers, rows)
        cap = self._peak + np.log(self._total / self.prompts * sqrt(len(rows)))
        return Weights(self._answers, rows, np.minimum(self._log_ratios, cap))

    @cached_property
    def effective_size(self) -> float:
        """Kish's: how many prompts of equal weight would give the same precision."""
        return 1 / float(self.by_prompt @ self.by_prompt) if self.prompts else 0.0

    @property
    def missed_by_labels(self) -> float:
        """How much the labelled answers understate the error, if by luck none of them is a heavy one."""
        kept_share = self.labelled.effective_size / self.labelled.prompts
        return sqrt(max(1, kept_share * self.prompts / self.effective_size))

    @property
    def mean_weight(self) -> float:
        """Before normalising. It is 1 in expectation when the logs cover all that the target says."""
        return exp(min(self._peak, 600)) * self._total / self.prompts

    @property
    def unseen(self) -> float:
        """The share of the target's answers that seems unlike anything in the logs.

        It is what the mean weight lacks of 1, where that passes a standard error. Logs that have missed the
        few heavy answers look precise and are not, and this is the sign of it.
        """
        error = sqrt(max(1 / self.effective_size - 1 / self.prompts, 0))
        lack, error = 1 - self.mean_weight, self.mean_weight * error
        return lack - error**2 / lack if lack > error else 0.0

    def mean(self, values: Floats) -> tuple[float, Floats]:
        """The weighted mean of a value per answer, and each prompt's share of its error.

        A share is how far the mean moves without that prompt, which for a heavy one is the larger figure.
        """
        value = float(self.shares @ values[self.rows])
        errors = self._answers.prompt_totals(self.rows, self.shares * (values[self.rows] - value))
        return value, errors / (1 - self.by_prompt)

    def fault(self, needs_labels: bool) -> str:
        """Why these weights cannot give an honest interval. Empty when they can."""
        if self.effective_size < max(min(LEAST_EFFECTIVE_SIZE, self.prompts / 2), LEAST_EFFECTIVE_LABELS):
            return f"reweighted, the {self.prompts:,} logged prompts are worth only {self.effective_size:.0f}"
        if self.unseen > MOST_UNSEEN:
            return f"about {self.unseen:.0%} of what it would say is unlike anything in the logs"
        if needs_labels and (worth := self.labelled.effective_size) < LEAST_EFFECTIVE_LABELS:
            return f"reweighted, the {self.labelled.prompts:,} labels in the logs are worth only {worth:.0f}"
        return ""
