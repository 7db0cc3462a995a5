"""From judged answers to estimates, comparisons and slices."""

from collections.abc import Sequence

import numpy as np

from druthers.errors import InputError
from druthers.evaluation import diagnostics
from druthers.evaluation.answers import Answers, Slice, known
from druthers.evaluation.estimators import difference_interval, value_interval
from druthers.evaluation.policies import Policies
from druthers.evaluation.results import Comparison, Evaluation, Interval, Mode, PolicyValue, SliceValues
from druthers.evaluation.verdict import Rule, decide
from druthers.readers.samples import normalize_name

FEWEST_IN_A_SLICE = 10  # labels; nobody chose that a slice should have so few, and skew misleads below it


def analyse(answers: Answers, baseline: int | None, rule: Rule, rivals: Sequence[int] = ()) -> Evaluation:
    """`rivals` are by default all the other policies."""
    policies, names = Policies(answers), answers.policies
    comparisons: list[Comparison] = []
    if baseline is not None and (rivals := list(rivals or (n for n in range(len(names)) if n != baseline))):
        # The comparisons share the error rate (Bonferroni), so trying more policies ships no more bad ones.
        shared = rule._replace(alpha=rule.alpha / len(rivals))
        favour = diagnostics.judge_favour(policies, rivals, baseline, shared.alpha)
        comparisons = [_compare(policies, rival, baseline, shared, favour.get(rival)) for rival in rivals]
    return Evaluation(
        mode=_mode(answers),
        confidence=1 - rule.alpha,
        policies={name: _value(policies, policy, rule.alpha) for policy, name in enumerate(names)},
        comparisons=comparisons,
        slices=[_slice(policies, each, baseline, rule.alpha) for each in answers.slices],
    )


def baseline_index(answers: Answers, baseline: str | None) -> int | None:
    """By default `base` or whatever wrote the logs. Without either, nothing is compared."""
    if baseline is None:
        return answers.policies.index("base") if "base" in answers.policies else answers.logger
    return policy_index(answers, baseline, "--baseline")


def policy_index(answers: Answers, name: str, option: str) -> int:
    if (name := normalize_name(name)) not in answers.policies:
        raise InputError(option, f"no policy is called {name}", f"Name one of: {', '.join(answers.policies)}")
    return answers.policies.index(name)


def _mode(answers: Answers) -> Mode:
    return "direct" if not answers.logged.any() else "ips" if answers.logged.all() else "dr"


def _value(policies: Policies, policy: int, alpha: float) -> PolicyValue:
    answers, footing = policies.answers, policies.footings[policy]
    estimate = policies.value(policy, answers.scored)
    interval = value_interval(estimate, alpha) if estimate else None
    scores, own = answers.scores[policy], answers.policy == policy
    missing = answers.prompts_with(~answers.logged) & ~answers.prompts_with(own)
    return PolicyValue(
        estimate=interval.estimate if interval else None,
        low=interval.low if interval else None,
        high=interval.high if interval else None,
        basis=footing.basis,
        estimator=footing.estimator,
        judge_mean=float(np.nanmean(scores)) if own.any() and answers.has_judge else None,
        prompts=int(policies.answered[policy].sum()),
        labels=int(known(answers.labels[policy]).sum()),
        judge_failures=int((own & ~answers.scored).sum()),
        missing_prompts=int(missing.sum()) if own.any() else 0,
        note=footing.note,
        calibration=diagnostics.calibration_bands(answers, policy),
        outside_labelled_range=diagnostics.outside_labelled_range(answers, policy),
        judge_use=diagnostics.judge_use(policies, policy, estimate),
        overlap=diagnostics.overlap(policies, policy),
    )


def _compare(
    policies: Policies, policy: int, baseline: int, rule: Rule, favour: Interval | None
) -> Comparison:
    names, both = policies.answers.policies, [policy, baseline]
    shared = int(policies.shared(policy, baseline).sum())
    if not shared and policies.answered[both].any(1).all():
        cause = f"{names[policy]} and {names[baseline]} share no scored prompt"
        raise InputError("prompt_id", cause, "Give both the same prompts, with the same ids")
    estimate = policies.difference(policy, baseline, policies.answers.scored)
    interval = difference_interval(estimate, rule.alpha) if estimate else None
    return Comparison(
        policy=names[policy],
        baseline=names[baseline],
        difference=interval.estimate if interval else None,
        low=interval.low if interval else None,
        high=interval.high if interval else None,
        confidence=1 - rule.alpha,
        prompts=shared,
        **decide(policies, both, estimate, rule)._asdict(),
        judge_favour=favour,
    )


def _slice(policies: Policies, part: Slice, baseline: int | None, alpha: float) -> SliceValues:
    answers = policies.answers
    found = SliceValues(part.field, part.value, int(answers.prompts_with(part.within).sum()), {}, {})
    for policy, name in enumerate(answers.policies):
        value = policies.value(policy, part.within, FEWEST_IN_A_SLICE)
        found.policies[name] = value_interval(value, alpha) if value else None
        if baseline is not None and policy != baseline:
            gain = policies.difference(policy, baseline, part.within, FEWEST_IN_A_SLICE)
            looks = len(answers.slices) * (len(answers.policies) - 1)
            found.differences[name] = difference_interval(gain, alpha / looks) if gain else None
    return found
