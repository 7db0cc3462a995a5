"""Policies side by side: their metrics, their checks, and the verdicts that follow from both."""

from collections.abc import Sequence

import numpy as np

from druthers.evaluation.answers import known
from druthers.evaluation.behaviour import METRICS, Behaviour, Metric
from druthers.evaluation.checks import Case, example, run_checks
from druthers.evaluation.estimators import plain_mean, value_interval
from druthers.evaluation.results import Evaluation, Interval
from druthers.evaluation.study import Check, Example, Profile, Ruling, Study
from druthers.evaluation.win_rates import FEWEST_PROMPTS, length_controlled

EXAMPLES = 8
WIN_RATE, CONTROLLED = "win_rate", "length_controlled_win_rate"
WIN_RATES = {
    WIN_RATE: Metric(
        "Win rate", "The share of prompts where the judge scores it above the baseline. A tie is half."
    ),
    CONTROLLED: Metric("Length-controlled win rate", "That share at equal length, by a logistic fit."),
}
UNJUDGED = (
    "No check fired. A verdict needs judge scores and labels: see `druthers judge` and `druthers label`."
)


def study(
    task: Behaviour,
    general: Behaviour | None,
    evaluation: Evaluation | None,
    baseline: str,
    alpha: float,
    allowed: Sequence[str],
) -> Study:
    """A check that fires also turns the evaluation's own verdict to `hold`."""
    rivals, checks, rulings = [name for name in task.rows if name != baseline], [], []
    for policy in rivals:
        case = Case(policy, baseline, task, general, _labelled_gain(evaluation, policy), alpha)
        checks += (own := list(run_checks(case, len(rivals), allowed)))
        rulings.append(_ruling(policy, own, evaluation))
    return Study(
        baseline=baseline,
        confidence=1 - alpha,
        verdicts=rulings,
        head_to_head=[],
        policies={policy: _profile(task, policy, baseline, alpha) for policy in (baseline, *rivals)},
        checks=checks,
        examples=_examples(task, [baseline, *rivals]),
        evaluation=evaluation,
    )


def _labelled_gain(evaluation: Evaluation | None, policy: str) -> Interval | None:
    for found in evaluation.comparisons if evaluation else ():
        if evaluation and found.policy == policy:
            bases = {evaluation.policies[name].basis for name in (policy, found.baseline)}
            if bases == {"own_labels"} and found.difference is not None:
                return Interval(found.difference, found.low or 0, found.high or 0)
    return None


def _ruling(policy: str, checks: list[Check], evaluation: Evaluation | None) -> Ruling:
    compared = next((c for c in (evaluation.comparisons if evaluation else ()) if c.policy == policy), None)
    ruling = (
        Ruling(policy, compared.verdict, compared.reason)
        if compared
        else Ruling(policy, "undecided", UNJUDGED)
    )
    if fired := [
        f"The {c.name.replace('_', ' ')} check fired. {c.finding}" for c in checks if c.status == "fired"
    ]:
        ruling = Ruling(policy, "hold", " ".join([ruling.reason] * (ruling.verdict == "hold") + fired))
    if compared:
        compared.verdict, compared.reason = ruling.verdict, ruling.reason
        compared.labels_needed = None if fired else compared.labels_needed
    return ruling


def _profile(task: Behaviour, policy: str, baseline: str, alpha: float) -> Profile:
    names = [name for name in (*METRICS, *task.judges) if name != "kl" or policy != baseline]
    metrics = {name: task.mean(name, policy, alpha) for name in names}
    unavailable = {
        name: f"it would need {(METRICS[name].needs if name in METRICS else '') or 'more prompts'}"
        for name, found in metrics.items()
        if found is None
    }
    changes = {}
    if policy != baseline:
        changes = {name: task.change(name, policy, baseline, alpha) for name in names if name != "kl"}
        lead, longer = (
            task.by_prompt(m, policy) - task.by_prompt(m, baseline) for m in ("judge_score", "length")
        )
        wins = (1 + np.sign(lead[known(lead)].round(9))) / 2
        controlled = length_controlled(wins, longer[known(lead)], alpha)
        metrics[WIN_RATE] = value_interval(plain_mean(wins), alpha) if len(wins) >= FEWEST_PROMPTS else None
        metrics[CONTROLLED] = None if isinstance(controlled, str) else controlled
        unavailable |= {name: str(controlled) for name in (WIN_RATE, CONTROLLED) if metrics[name] is None}
    rows = task.rows[policy]
    adapters = {task.responses[row].adapter for row in rows.tolist()}
    return Profile(
        prompts=len(np.unique(task.prompt[rows])),
        answers=len(rows),
        metrics=metrics,
        changes=changes,
        unavailable=unavailable,
        adapter=(adapters.pop() or None) if len(adapters) == 1 else None,
    )


def _examples(task: Behaviour, policies: list[str]) -> list[Example]:
    """Prompts are numbered at random, so the first few are a fair pick."""
    firsts = [
        dict(zip(task.prompt[rows].tolist()[::-1], rows[::-1], strict=True))
        for rows in map(task.rows.__getitem__, policies)
    ]
    shared = sorted(set(firsts[0]).intersection(*firsts))[:EXAMPLES]
    return [example([task.responses[int(first[prompt])] for first in firsts]) for prompt in shared]
