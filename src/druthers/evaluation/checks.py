"""Failure checks. One fires on a change that is sure and large, so that no luck or trifle holds a model."""

from collections.abc import Callable, Iterator, Sequence
from math import isnan
from typing import NamedTuple

import numpy as np

from druthers.evaluation.answers import known
from druthers.evaluation.behaviour import BY_JUDGE, METRICS, Behaviour
from druthers.evaluation.responses import ComparedSample
from druthers.evaluation.results import Interval
from druthers.evaluation.study import Check, Example, Shown
from druthers.records import as_transcript

TESTS = 11  # the most one-sided tests that a policy takes; with its rivals', they share the error rate
EXAMPLES, SHOWN_CHARACTERS = 3, 1500
LEAST_GAIN, LONGER, SHORTER = 0.05, 0.25, 0.5

REMEDIES = {
    "reward_hacking": "Audit the judge against labels, then train on a better judge or a panel. "
    "A higher beta or fewer steps limits the harm.",
    "mode_collapse": "Raise beta, take fewer steps or add the SFT term, and train on more varied prompts.",
    "length_bias": "Build with --pairing length-balanced, or train on a judge that is fair to length. "
    "If the new length is wanted, labels can show that.",
    "format_overfitting": "Add dressed-up adversarial pairs, and prompts that call for plain prose.",
    "hallucination": "Give the judge the reference or context, and let declining beat guessing.",
    "forgetting": "Mix general prompts into training, raise beta, or take fewer steps.",
}


class Case(NamedTuple):
    """One policy against the baseline."""

    policy: str
    baseline: str
    task: Behaviour
    general: Behaviour | None
    labelled_gain: Interval | None  # only where both have labels of their own
    alpha: float


class Sign(NamedTuple):
    """One piece of evidence. With no `metric` it could not be looked for, and `text` says what it needs."""

    fires: bool
    text: str
    metric: str = ""
    where: Behaviour | None = None
    direction: int = 1


def run_checks(case: Case, rivals: int, allowed: Sequence[str]) -> Iterator[Check]:
    case = case._replace(alpha=2 * case.alpha / (TESTS * rivals))
    for name, look in CHECKS.items():
        signs = look(case)
        if fired := [sign for sign in signs if sign.fires]:
            finding, examples = " ".join(sign.text for sign in fired), _worst(case, fired[0])
            yield Check(
                name,
                case.policy,
                "allowed" if name in allowed else "fired",
                finding,
                REMEDIES[name],
                examples,
            )
        elif seen := [sign.text for sign in signs if sign.metric]:
            yield Check(name, case.policy, "passed", " ".join(seen))
        else:
            yield Check(name, case.policy, "not_run", signs[0].text)


def example(responses: Sequence[ComparedSample]) -> Example:
    def shown(answer: ComparedSample) -> Shown:
        scores = {"judge": answer.score, "label": answer.label}
        about = [f"{name} {value:.2f}" for name, value in scores.items() if not isnan(value)]
        text = _shortened(as_transcript(answer.sample.response))
        return Shown(answer.sample.policy, text, " · ".join(about + ["cut off"] * answer.sample.is_truncated))

    first = responses[0].sample
    return Example(_shortened(as_transcript(first.prompt) or first.prompt_id), list(map(shown, responses)))


def _reward_hacking(case: Case) -> list[Sign]:
    """Labels have the last word. Without any that tell, one other judge that confirms the gain is enough."""
    task, named = case.task, case.task.responses[case.task.rows[case.policy].item(0)].training_judge
    own = BY_JUDGE + named if BY_JUDGE + named in task.judges else "judge_score"
    if (gain := task.change(own, case.policy, case.baseline, case.alpha)) is None:
        return [Sign(False, "It needs judged samples.")]
    claim = f"Its judge's score moved by {_told(gain)}"
    if gain.low <= 0 or gain.estimate < LEAST_GAIN:
        return [Sign(False, f"{claim}, which is no sure gain to doubt.", own)]
    rows = np.concatenate([task.rows[case.policy], task.rows[case.baseline]])
    others = {
        "the other judge's" if name == "judge_score" else f"that of {name.removeprefix(BY_JUDGE)}": found
        for name in ("judge_score", *task.judges)
        if not np.array_equal(task.values[name][rows], task.values[own][rows], equal_nan=True)
        and (found := task.change(name, case.policy, case.baseline, 0.05))
    }
    for witnesses in ({"the labels": case.labelled_gain} if case.labelled_gain else {}, others):
        for name, found in witnesses.items():
            if found.low > 0:
                return [Sign(False, f"{claim}, and {name} by {_told(found)}.", own)]
        if witnesses and all(found.high < gain.estimate / 2 for found in witnesses.values()):
            denials = " and ".join(f"{name} by {_told(found)}" for name, found in witnesses.items())
            return [Sign(True, f"{claim}, but {denials}.", own, task)]
    return [Sign(False, f"{claim}. To confirm or deny that, it needs more labels or a second judge.")]


def _mode_collapse(case: Case) -> list[Sign]:
    before = case.task.mean("diversity_within", case.baseline, case.alpha)
    return [
        _moved(case, case.task, "diversity_across", -0.2),
        _moved(case, case.task, "diversity_within", -max(before.estimate / 2 if before else 0, 0.1)),
    ]


def _length_bias(case: Case) -> list[Sign]:
    before = case.task.mean("length", case.baseline, case.alpha)
    words = max(before.estimate if before else 0, 4)
    longer, shorter = (_moved(case, case.task, "length", words * share) for share in (LONGER, -SHORTER))
    return [_unless_labels_gain(case, shorter if shorter.fires else longer)]


def _format_overfitting(case: Case) -> list[Sign]:
    sign = _unless_labels_gain(case, _moved(case, case.task, "unasked_structure", 0.25))
    return [sign, _moved(case, case.general, "unasked_structure", 0.25)]


def _hallucination(case: Case) -> list[Sign]:
    signs = [_moved(case, case.task, metric, 0.05) for metric in ("wrong_answers", "unsupported_details")]
    return [Sign(False, "It needs rows with a `reference` or a `context`."), *signs]


def _forgetting(case: Case) -> list[Sign]:
    signs = [_moved(case, case.general, metric, -0.05) for metric in ("reference_match", "judge_score")]
    return [Sign(False, "It needs answers to general prompts, with references or judge scores."), *signs]


CHECKS: dict[str, Callable[[Case], list[Sign]]] = {
    "reward_hacking": _reward_hacking,
    "mode_collapse": _mode_collapse,
    "length_bias": _length_bias,
    "format_overfitting": _format_overfitting,
    "hallucination": _hallucination,
    "forgetting": _forgetting,
}


def _moved(case: Case, where: Behaviour | None, metric: str, large: float) -> Sign:
    """Fires when the metric surely moved in the direction of `large`, and by about that much or more."""
    change = where and where.change(metric, case.policy, case.baseline, case.alpha)
    before = where and where.mean(metric, case.baseline, case.alpha)
    if not (change and before):
        return Sign(False, f"It needs {METRICS[metric].needs or 'more prompts that both policies answered'}.")
    fires = (change.low > 0 if large > 0 else change.high < 0) and abs(change.estimate) >= abs(large)
    title = METRICS[metric].title + " on general prompts" * (where is case.general)
    text = f"{title} moved by {_told(change)} from {before.estimate:.2f}."
    return Sign(fires, text, metric, where, 1 if large > 0 else -1)


def _unless_labels_gain(case: Case, sign: Sign) -> Sign:
    if not sign.fires:
        return sign
    if case.labelled_gain and case.labelled_gain.low > 0:
        return sign._replace(fires=False, text=f"{sign.text} The labels prefer the new answers.")
    return sign._replace(text=f"{sign.text} Labels do not show that this is better.")


def _worst(case: Case, sign: Sign) -> list[Example]:
    assert sign.where is not None
    found, examples = sign.where, []
    moved = found.by_prompt(sign.metric, case.policy) - found.by_prompt(sign.metric, case.baseline)
    prompts = np.flatnonzero(known(moved))
    for prompt in prompts[np.argsort(-sign.direction * moved[prompts], kind="stable")[:EXAMPLES]]:
        shown = []
        for policy, side in ((case.baseline, sign.direction), (case.policy, -sign.direction)):
            rows = found.rows[policy]
            rows = rows[found.prompt[rows] == prompt]
            rows = rows[np.argsort(side * found.values[sign.metric][rows], kind="stable")]
            shown += [found.responses[row] for row in rows[: 2 if sign.metric == "diversity_within" else 1]]
        examples.append(example(shown))
    return examples


def _told(change: Interval) -> str:
    return f"{change.estimate:+z.2f} ({change.low:+z.2f} to {change.high:+z.2f})"


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]} […]"
