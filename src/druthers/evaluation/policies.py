"""Each policy's value, and the difference between two, by the estimator that its footing allows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from druthers.evaluation.answers import Answers, Mask, known
from druthers.evaluation.calibration import SharedCalibration, answer_features, predict_labels
from druthers.evaluation.estimators import FEWEST_LABELS, Estimate, Series, corrected_mean, plain_mean
from druthers.evaluation.footing import answered, find_footing, logged_weights
from druthers.evaluation.weights import Weights

LABELS_FOR_A_VERDICT = 20
MOSTLY_PAIRED = 0.75


class Policies:
    """`within` says which answers count. A refused number is None."""

    def __init__(self, answers: Answers) -> None:
        self.answers, self.features = answers, answer_features(answers)
        self.footings = [find_footing(answers, policy) for policy in range(len(answers.policies))]
        self.answered = np.stack([answered(answers, policy) for policy in range(len(answers.policies))])
        own = np.array([footing.basis == "own_labels" for footing in self.footings])
        self.random_labels = known(answers.labels) & own[:, None]
        self._predictions = predict_labels(answers, self.features, answers.labelled & own[answers.policy])
        self._most_labelled = int(self.random_labels.sum(1).argmax())

    def shared(self, policy: int, baseline: int) -> Mask:
        prompts: Mask = self.answered[policy] & self.answered[baseline]
        return prompts

    def series(self, policy: int, within: Mask) -> Series:
        answers = self.answers
        rows = answers.rows(policy, answers.scored & within)
        labelled = rows[answers.labelled[rows]]
        return Series(
            answers.prompt_means(labelled, answers.label),
            answers.prompt_means(labelled, self._predictions),
            answers.prompt_means(rows, self._predictions),
        )

    def value(self, policy: int, within: Mask, fewest: int = FEWEST_LABELS) -> Estimate | None:
        answers, footing = self.answers, self.footings[policy]
        if footing.refused:
            return None
        if footing.estimator != "direct":
            weights = self._weights(policy, within)
            return None if weights is None else self._reweighted(policy, weights, within)
        if footing.basis == "own_labels":
            return self._corrected(self.series(policy, within), within, fewest)
        drawn = Weights(answers, answers.rows(policy, answers.scored & within))
        if drawn.prompts < fewest:
            return None
        if footing.basis == "borrowed":
            return self._shared.mean(drawn)
        return plain_mean(answers.prompt_means(drawn.rows, answers.score))

    def difference(
        self, policy: int, baseline: int, within: Mask, fewest: int = FEWEST_LABELS
    ) -> Estimate | None:
        """On the prompts that both have: per prompt where most labels are paired, else from two values."""
        answers, both = self.answers, [policy, baseline]
        shared = self.shared(policy, baseline)
        for each in both:
            if len(rows := answers.rows(each, answers.scored)):
                shared &= answers.prompt_totals(rows[within[rows]]) > 0
        within, labelled = within & shared[answers.prompt], self.random_labels[both] & shared
        if labelled.all(0).sum() >= max(LABELS_FOR_A_VERDICT, MOSTLY_PAIRED * labelled.sum(1).min()):
            gains = self.series(policy, within).minus(self.series(baseline, within))
            return self._corrected(gains, within, fewest)
        new, old = (
            self._beside(policy, baseline, within, fewest),
            self._beside(baseline, policy, within, fewest),
        )
        return None if new is None or old is None else new - old

    def _beside(self, policy: int, other: int, within: Mask, fewest: int) -> Estimate | None:
        """The logger is estimated as the reweighted policy is, so that only the weights tell them apart."""
        footing = self.footings[other]
        if policy != self.answers.logger or footing.estimator == "direct" or footing.refused:
            return self.value(policy, within, fewest)
        if (weights := self._weights(other, within)) is None:
            return None
        return self._reweighted(
            policy if footing.estimator == "dr" else other, Weights(self.answers, weights.rows), within
        )

    def _corrected(self, series: Series, within: Mask, fewest: int) -> Estimate | None:
        if (count := known(series.labels).sum()) < fewest:
            return None
        helps = self.random_labels[self._most_labelled].sum() >= 2 * count
        companion = self.series(self._most_labelled, within) if helps else None
        return corrected_mean(series, self.answers.binary, companion)

    def _weights(self, target: int, within: Mask) -> Weights | None:
        weights = logged_weights(self.answers, target, within & self.answered[target][self.answers.prompt])
        return None if weights.fault(self.footings[target].basis == "borrowed") else weights

    def _reweighted(self, policy: int, weights: Weights, within: Mask) -> Estimate | None:
        """DR if the policy has answers of its own, and IPS if not."""
        answers, basis = self.answers, self.footings[policy].basis
        if basis == "judge_only":
            value, from_prompts = weights.mean(answers.score)
            estimate = Estimate(value, from_prompts, 0 * from_prompts, weights.effective_size)
        else:
            rows = answers.rows(policy, answers.scored)
            drawn = Weights(answers, rows[within[rows]]) if len(rows) else weights
            if drawn.prompts < FEWEST_LABELS:
                return None
            estimate = self._shared.mean(drawn, weights)
        return replace(estimate, unseen=weights.unseen)

    @cached_property
    def _shared(self) -> SharedCalibration:
        return SharedCalibration(self.answers, self.features)
