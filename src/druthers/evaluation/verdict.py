"""Ship, hold or undecided, with the reason, and for undecided what would decide it."""

from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from druthers.errors import require
from druthers.evaluation.answers import Answers, Mask, known
from druthers.evaluation.estimators import FEWEST_LABELS, Estimate, difference_interval, quantile
from druthers.evaluation.policies import LABELS_FOR_A_VERDICT, Policies
from druthers.evaluation.results import Verdict

POWER_80 = 0.84  # the normal quantile that gives an 80% chance of a decision
TOO_MANY_PROMPTS = 100_000
# Ten looks, each at a fifth of the error rate, spend about all of it (Pocock 1977). Later looks get less.
ONE_LOOKS_SHARE, EVENLY_SPENT_UP_TO = 0.2, 200


class Rule(NamedTuple):
    alpha: float = 0.05
    margin: float = 0.0
    one_look: bool = False

    def to_ship(self, labels: float) -> float:
        """The error rate that a `ship` on this many labels may spend.

        Adding labels and looking again is how an undecided comparison gets decided, and the files do not
        say how often that happened. So every look is held to a rate that is safe for all of them.
        """
        return self.alpha * (1 if self.one_look else ONE_LOOKS_SHARE * min(1, EVENLY_SPENT_UP_TO / labels))


def checked_rule(alpha: float, margin: float, one_look: bool) -> Rule:
    require(
        0 < alpha < 0.5, "--alpha", alpha, "an error rate between 0 and 0.5, such as 0.05 for 95% intervals"
    )
    require(-1 < margin < 1, "--margin", margin, "a difference in mean label, between -1 and 1")
    return Rule(alpha, margin, one_look)


class Decision(NamedTuple):
    verdict: Verdict
    reason: str
    labels_needed: int | None = None


def decide(policies: Policies, both: list[int], estimate: Estimate | None, rule: Rule) -> Decision:
    """For the first of `both` against the second. A tuned model can game its judge, so both need labels."""
    answers, shared = policies.answers, policies.shared(*both)
    counts = (policies.random_labels[both] & shared).sum(1)
    if estimate is None or shared.sum() < LABELS_FOR_A_VERDICT:
        return _labels_wanted(policies, both, shared)
    interval = difference_interval(estimate, rule.alpha)
    # To hold, the baseline's labels may lie on prompts that the other policy did not answer.
    backing = policies.random_labels[both].sum(1) if interval.high < rule.margin else counts
    if backing.min() < LABELS_FOR_A_VERDICT:
        return _labels_wanted(policies, both, shared)
    if counts.min() == shared.sum() and answers.batches <= 1:  # all labelled, and not bit by bit
        rule = rule._replace(one_look=True)
    line = f"the margin, {rule.margin:+g}" if rule.margin else "zero"
    if interval.low <= rule.margin <= interval.high:
        return _undecided(f"The interval includes {line}.", estimate, rule, int(shared.sum()))
    better, unscored = interval.low > rule.margin, _unscored_share(answers, both)
    lies = f"lies {'above' if better else 'below'} {line}"
    # At worst, every unscored prompt goes wholly the other way.
    low, high = (1 - unscored) * interval.low - unscored, (1 - unscored) * interval.high + unscored
    if low <= rule.margin <= high:
        gap = f"{unscored:.1%} of the prompts are missing or unscored for one policy, enough to reverse that"
        return Decision("undecided", f"The interval {lies}, but {gap}. Sample and judge them.")
    if better and difference_interval(estimate, rule.to_ship(estimate.count)).low <= rule.margin:
        narrow = (
            f"The interval {lies}, but so narrowly that checking after each batch of labels could do that "
            "by luck. If the number of labels was fixed beforehand, --one-look says so."
        )
        return _undecided(narrow, estimate, rule, int(shared.sum()))
    reason = f"The whole interval {lies}, and labels on both policies' own answers back it."
    return Decision("ship" if better else "hold", reason)


def _labels_wanted(policies: Policies, both: list[int], shared: Mask) -> Decision:
    notes = dict.fromkeys(policies.footings[policy].note for policy in both if policies.footings[policy].note)
    needs = (
        f"A verdict needs labels on both policies' answers to {LABELS_FOR_A_VERDICT} or more random prompts"
    )
    short = {
        policy: LABELS_FOR_A_VERDICT - int((policies.random_labels[policy] & shared).sum()) for policy in both
    }
    count: int | None
    if shared.sum() < LABELS_FOR_A_VERDICT:
        wanted, count = f"{needs}, and they share only {shared.sum()} scored prompts.", None
    elif any(policies.footings[policy].estimator == "ips" for policy in both):
        wanted, count = f"{needs}, which logs alone cannot give.", None
    else:
        listed = " and ".join(_more_of(policies, policy, more) for policy, more in short.items() if more > 0)
        wanted, count = f"{needs}: label at least {listed}.", max(short.values())
    return Decision("undecided", " ".join([*notes, wanted]), count)


def _more_of(policies: Policies, policy: int, more: int) -> str:
    name, given = policies.answers.policies[policy], known(policies.answers.labels[policy]).sum()
    if given >= FEWEST_LABELS and not policies.random_labels[policy].any():
        return f"{more} of {name} in place of its present ones"
    return f"{more} more of {name}"


def _unscored_share(answers: Answers, both: list[int]) -> float:
    """The share of the two policies' prompts, or of their draws, on which they cannot be compared.

    A prompt that only the logs have was never put to the other policy, so it is not missing.
    """
    theirs = np.isin(answers.policy, both)
    failed = answers.cell_means((~answers.scored).astype(float), theirs)[both]
    asked = answers.prompts_with(theirs & ~answers.logged)
    return float(np.nan_to_num(failed, nan=1).sum(0).clip(max=1)[asked].mean())


def _undecided(why: str, estimate: Estimate, rule: Rule, prompts: int) -> Decision:
    """Labels shrink only their own part of the variance. Past that, it takes more prompts."""
    gap, have = estimate.value - rule.margin, int(estimate.count)
    from_prompts = float(np.square(estimate.from_prompts).sum())
    one_label = max(estimate.variance + estimate.padding - from_prompts, 0) * have
    count = have
    while count < TOO_MANY_PROMPTS:
        count = _next_round_number(count)
        error = sqrt(one_label / count + from_prompts * prompts / max(prompts, count))
        if (quantile(count, rule.to_ship(count) if gap > 0 else rule.alpha) + POWER_80) * error <= abs(gap):
            break
    else:
        return Decision("undecided", f"{why} Any difference is too small for more labels to find.")
    takes = f"{why} If the difference is real, showing it takes"
    if count > prompts:
        return Decision("undecided", f"{takes} about {count:,} prompts with both answers labelled.")
    need = f"labels on both answers to about {count - have:,} more random prompts ({have:,} have them)"
    return Decision("undecided", f"{takes} {need}.", count - have)


def _next_round_number(count: int) -> int:
    step = 10 ** max(len(str(count)) - 2, 1)
    return int(ceil((count + 1) / step) * step)
