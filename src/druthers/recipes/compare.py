"""`druthers compare`: policies side by side, with failure checks that feed the verdict."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from druthers.errors import InputError, require
from druthers.evaluation.analysis import analyse
from druthers.evaluation.answers import Answers, known
from druthers.evaluation.behaviour import Behaviour
from druthers.evaluation.checks import CHECKS
from druthers.evaluation.pass_rates import add_pass_rates
from druthers.evaluation.profiles import study
from druthers.evaluation.reading import read_answers
from druthers.evaluation.responses import read_responses
from druthers.evaluation.results import Comparison, Evaluation
from druthers.evaluation.study import Study, TrainingFigures
from druthers.evaluation.table import answer_rows, tabulate_batches
from druthers.evaluation.verdict import Rule, checked_rule
from druthers.files import OutputFile, PathLike
from druthers.readers.options import parse_evaluation_options
from druthers.readers.samples import iter_batches, normalize_name
from druthers.readers.score_values import Named
from druthers.readers.source import Source
from druthers.readers.values import plain_name
from druthers.records import ADAPTER_FILES
from druthers.training.results import read_training


def compare(
    path: Source,
    *,
    baseline: str | None = None,
    general: Source | None = None,
    allow: str | Iterable[str] | None = None,
    field: Named = None,
    score: Named = None,
    scale: Named | float = None,
    score_scope: str = "turn",
    alpha: float = 0.05,
    margin: float = 0.0,
    one_look: bool = False,
    out: PathLike | None = None,
) -> Study:
    """Measure each policy's behaviour, check it against `baseline` (by default, `base`), and give a verdict.

    `general` holds the same policies' answers to prompts from outside the task.
    """
    rule, allowed = checked_rule(alpha, margin, one_look), allowed_checks(allow)
    options = parse_evaluation_options(field, score_scope, score, scale)
    rows, others = answer_rows(path), answer_rows(general or ())
    rows.files = [file for file in rows.files if not any(map(file.samefile, others.files))]
    output = None if out is None else OutputFile(out, rows.files + others.files)
    batches = list(iter_batches(rows, options))
    task = Behaviour(read_responses(batches, rows.name, options))
    base = _baseline(task, baseline, rows.name)
    outside = None
    if general:
        outside = Behaviour(read_responses(list(iter_batches(others, options)), others.name, options))
    if outside and (lacking := [policy for policy in task.rows if policy not in outside.rows]):
        raise InputError(
            others.name, f"it has no answers of {lacking[0]}", "Sample every policy on these prompts"
        )
    answers, evaluation, table = None, None, tabulate_batches(batches, rows, options)
    if known(table["score"]).any() or known(table["label"]).any():
        reading = read_answers(table)
        if base not in (answers := reading.answers).policies:
            raise InputError(
                rows.name, f"the answers of {base} are not judged", "Judge every policy's answers"
            )
        evaluation = analyse(answers, answers.policies.index(base), rule)
        evaluation.skipped, evaluation.notes = reading.skipped, reading.notes
    result = study(task, outside, evaluation, base, alpha, allowed)
    if answers and evaluation:
        result.head_to_head = _head_to_head(answers, evaluation, base, rule)
        add_pass_rates(result, answers, evaluation)
    for profile in result.policies.values():
        profile.training = _training_figures(Path(profile.adapter)) if profile.adapter else None
    if output is not None and out is not None:
        from druthers.report.pages import study_page

        result.report = os.fspath(out)
        with output.staged() as scratch:
            scratch.write_text(study_page(result), encoding="utf-8")
    return result


def allowed_checks(allow: str | Iterable[str] | None) -> list[str]:
    allowed = [plain_name(name) for name in ([allow] if isinstance(allow, str) else allow or ())]
    for name in allowed:
        require(name in CHECKS, "--allow", name, f"one of {', '.join(CHECKS)}")
    return allowed


def _baseline(task: Behaviour, asked: str | None, source: str) -> str:
    if (name := normalize_name(asked or "base")) not in task.rows:
        raise InputError("--baseline", f"no policy is called {name}", f"Name one of: {', '.join(task.rows)}")
    if len(task.rows) < 2:
        raise InputError(source, f"all the answers are those of {name}", "Give another policy's answers too")
    for policy, rows in task.rows.items():
        if not np.isin(task.prompt[rows], task.prompt[task.rows[name]]).any():
            raise InputError(
                source, f"{policy} and {name} share no prompt", "Give both the same prompts and ids"
            )
    return name


def _head_to_head(answers: Answers, evaluation: Evaluation, baseline: str, rule: Rule) -> list[Comparison]:
    """The leader is picked with hindsight, so the error rate is shared among every two rivals."""
    values = {
        n: p.estimate for n, p in evaluation.policies.items() if n != baseline and p.estimate is not None
    }
    if len(values) < 2:
        return []
    leader, pairs = max(values, key=values.__getitem__), len(values) * (len(values) - 1) / 2
    return analyse(
        answers,
        answers.policies.index(leader),
        Rule(rule.alpha * (len(values) - 1) / pairs, 0, rule.one_look),
        [answers.policies.index(name) for name in values if name != leader],
    ).comparisons


def _training_figures(adapter: Path) -> TrainingFigures | None:
    if (result := read_training(adapter)) is None:
        return None
    steps = [metrics for metrics in result.history if metrics.split == "train"]
    losses = {metrics.step: metrics.loss for metrics in result.history if metrics.split == "validation"}
    return TrainingFigures(
        steps=result.steps,
        steps_to_converge=result.steps_to_converge,
        final_validation_loss=losses[max(losses)] if losses else None,
        best_validation_loss=min(losses.values(), default=None),
        seconds=result.seconds,
        peak_megabytes=max((metrics.peak_megabytes or 0 for metrics in steps), default=0) or None,
        trainable_parameters=result.trainable_parameters,
        adapter_megabytes=(adapter / ADAPTER_FILES[1]).stat().st_size / 1e6,
        tokens_per_second=float(np.median([metrics.tokens_per_second or 0 for metrics in steps])),
    )
