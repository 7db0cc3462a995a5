"""An evaluation as tables and plain sentences, for both the terminal and the HTML page."""

from druthers.evaluation.results import Comparison, Evaluation, Interval, Overlap, PolicyValue
from druthers.report.summaries import Summary, Table

BASES = {"own_labels": "own labels", "borrowed": "borrowed", "judge_only": "judge only"}
MODES = {
    "direct": "Direct mode: each policy is judged on answers of its own.",
    "ips": "IPS mode: the logged answers are reweighted to stand for each policy's.",
    "dr": "Doubly robust mode: fresh answers, checked against the reweighted logs where those allow it.",
}
OFTEN_OUTSIDE, USELESS, FAR_FROM_ONE = 0.05, 0.1, 2
SCORE_RANGES = {
    "under 0.4": (0, 0.4),
    "0.4 to 0.6": (0.4, 0.6),
    "0.6 to 0.8": (0.6, 0.8),
    "0.8 and over": (0.8, 1),
}


def policies_summary(evaluation: Evaluation) -> Summary:
    rows, notes = [], []
    for name, policy in evaluation.policies.items():
        figures = ["refused", ""]
        if policy.estimate is not None:
            figures = [f"{policy.estimate:.3f}", f"{policy.low:.3f} to {policy.high:.3f}"]
        basis = BASES[policy.basis] + (
            "" if policy.estimator == "direct" else f", {policy.estimator.upper()}"
        )
        judged = "" if policy.judge_mean is None else f"{policy.judge_mean:.3f}"
        rows.append([name, *figures, basis, f"{policy.labels:,} of {policy.prompts:,}", judged])
        if policy.note and not any(policy.note in comparison.reason for comparison in evaluation.comparisons):
            notes.append(policy.note)
        if policy.judge_failures:
            notes.append(
                f"The judge failed on {policy.judge_failures:,} answers of {name}, which are left out."
            )
        if policy.missing_prompts:
            notes.append(f"{name} has no answer to {policy.missing_prompts:,} of the prompts.")
    notes += [f"{each.detail}: {each.rows:,} (see {'; '.join(each.first)})." for each in evaluation.skipped]
    header = [
        "Policy",
        "estimate",
        f"{percent(evaluation.confidence)} interval",
        "basis",
        "labelled",
        "judge",
    ]
    return [Table(header, rows), *dict.fromkeys(notes), *evaluation.notes]


def comparison_sentence(comparison: Comparison) -> str:
    sides = f"{comparison.policy} against {comparison.baseline}"
    if comparison.difference is None:
        return f"{sides}: no difference can be given."
    interval = f"{percent(comparison.confidence)} interval {comparison.low:+.3f} to {comparison.high:+.3f}"
    return f"{sides}: {comparison.difference:+.3f} ({interval})."


def judge_summary(evaluation: Evaluation) -> Summary:
    """Calibration, what the judge adds to the labels, whom it favours, and where no label checks it."""
    policies = evaluation.policies.items()
    rows = [
        [name, *(_mean_label(policy, *span) for span in SCORE_RANGES.values())]
        for name, policy in policies
        if policy.labels and policy.calibration
    ]
    summary: Summary = [Table(["Mean label (count) at a judge score", *SCORE_RANGES], rows)] if rows else []
    for name, policy in policies:
        if use := policy.judge_use:
            explains = f"The judge explains {use.explained:.0%} of the variation in the labels of {name}"
            if use.explained < USELESS:
                summary.append(f"{explains}, so the interval is about that of the labels alone.")
            elif policy.labels < policy.prompts:
                work = f"{policy.labels:,} labels do the work of {use.effective_labels:,.0f}"
                summary.append(f"{explains}. With it, {work}.")
            else:
                summary.append(f"{explains}.")
        if (outside := policy.outside_labelled_range) and outside > OFTEN_OUTSIDE:
            summary.append(
                f"{outside:.0%} of the judge scores of {name} are higher or lower than any labelled one."
            )
    favours = [_favour(each, each.judge_favour) for each in evaluation.comparisons if each.judge_favour]
    if favours and not any(favours):
        return [*summary, "The labels do not show that the judge favours any policy."]
    return [*summary, *filter(None, favours)]


def overlap_summary(evaluation: Evaluation) -> Summary:
    overlaps = {name: policy.overlap for name, policy in evaluation.policies.items() if policy.overlap}
    if not overlaps:
        return []
    header = ["Logs reweighted for", "prompts", "worth", "labels worth", "heaviest 1% hold", "mean weight"]
    rows = [
        [
            name,
            f"{each.prompts:,}",
            f"{each.effective_size:,.0f}",
            f"{each.effective_labels:,.0f}",
            f"{next(held for share, held in each.heaviest if share >= 0.01):.0%}",
            f"{each.mean_weight:.3g}",
        ]
        for name, each in overlaps.items()
    ]
    meaning = "Worth is the effective sample size: as many prompts of equal weight would be as precise."
    answered = [name for name in overlaps if _reweighted(evaluation.policies[name])]
    return [
        Table(header, rows),
        meaning,
        *filter(None, (_coverage(name, overlaps[name]) for name in answered)),
    ]


def slices_summary(evaluation: Evaluation) -> Summary:
    summary: Summary = []
    for field in dict.fromkeys(each.field for each in evaluation.slices):
        rows = [
            [
                f"{each.value}: {name}",
                f"{each.prompts:,}",
                _figure(value, ".3f"),
                _figure(each.differences[name], "+.3f") if name in each.differences else "",
            ]
            for each in evaluation.slices
            if each.field == field
            for name, value in each.policies.items()
        ]
        summary.append(Table([f"By {field}", "prompts", "estimate", "against the baseline"], rows))
    if summary:
        summary.append(
            "Slices give no verdict. Their differences share the error rate, and one is refused when it has "
            "too few labels or the whole policy is refused."
        )
    return summary


def percent(share: float) -> str:
    return f"{share * 100:.{3 if share < 0.999 else 6}g}%"


def _figure(interval: Interval | None, form: str) -> str:
    if interval is None:
        return "refused"
    return f"{interval.estimate:{form}} ({interval.low:{form}} to {interval.high:{form}})"


def _mean_label(policy: PolicyValue, low: float, high: float) -> str:
    bands = [band for band in policy.calibration if low <= band.low < high and band.mean_label is not None]
    if not (count := sum(band.labelled_prompts for band in bands)):
        return ""
    return f"{sum((band.mean_label or 0) * band.labelled_prompts for band in bands) / count:.2f} ({count:,})"


def _favour(comparison: Comparison, favour: Interval) -> str:
    favoured, other = comparison.policy, comparison.baseline
    if favour.low <= 0 <= favour.high:
        return ""
    if favour.high < 0:
        favoured, other = other, favoured
    return (
        f"The judge favours {favoured} more than the labels do: at the same judge score, its labels are "
        f"{abs(favour.estimate):.2f} lower than those of {other}. The estimates correct for that."
    )


def _reweighted(policy: PolicyValue) -> bool:
    return policy.estimator != "direct" and policy.estimate is not None


def _coverage(name: str, overlap: Overlap) -> str:
    if overlap.unseen >= 0.01:
        return f"The logs seem to miss {overlap.unseen:.0%} of what {name} says, which widens its interval."
    if overlap.mean_weight > FAR_FROM_ONE:
        return f"The mean weight for {name} should be near 1. Were both log-probabilities computed alike?"
    return ""
