"""`druthers evaluate`: calibrated estimates, paired differences and the verdict."""

import os
from collections.abc import Iterable

from druthers.errors import InputError
from druthers.evaluation.analysis import analyse, baseline_index
from druthers.evaluation.reading import read_answers
from druthers.evaluation.results import Evaluation
from druthers.evaluation.table import answer_rows, read_table
from druthers.evaluation.verdict import checked_rule
from druthers.files import OutputFile, PathLike
from druthers.readers.options import parse_evaluation_options
from druthers.readers.score_values import Named
from druthers.readers.source import Source


def evaluate(
    path: Source | None = None,
    *,
    logged: Source | None = None,
    baseline: str | None = None,
    by: str | Iterable[str] | None = None,
    field: Named = None,
    score: Named = None,
    scale: Named | float = None,
    score_scope: str = "turn",
    alpha: float = 0.05,
    margin: float = 0.0,
    one_look: bool = False,
    out: PathLike | None = None,
) -> Evaluation:
    """Estimate each policy's mean label, and compare each with `baseline` (by default, `base`).

    `path` holds fresh answers and labels, and `logged` one policy's logs with log-probabilities.
    """
    rule = checked_rule(alpha, margin, one_look)
    options = parse_evaluation_options(field, score_scope, score, scale)
    if path in (None, ()) and logged in (None, ()):
        raise InputError(
            "evaluate", "there is nothing to read", "Give judged samples, --logged FILE, or both"
        )
    fresh, logs = (answer_rows(() if source is None else source) for source in (path, logged))
    fresh.files = [file for file in fresh.files if not any(map(file.samefile, logs.files))]
    output = None if out is None else OutputFile(out, fresh.files + logs.files)
    slicing = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    reading = read_answers(read_table(fresh, logs, options, slicing))
    base = baseline_index(reading.answers, baseline)
    result = analyse(reading.answers, base, rule)
    result.skipped, result.notes = reading.skipped, reading.notes
    if base is None and len(result.policies) > 1:
        result.notes.append("No policy is called base, so nothing is compared. Name one with --baseline.")
    if output is not None and out is not None:
        from druthers.report.pages import evaluation_page

        result.report = os.fspath(out)
        with output.staged() as scratch:
            scratch.write_text(evaluation_page(result), encoding="utf-8")
    return result
