"""Results on a terminal."""

import re

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from druthers.datasets.results import Inspection
from druthers.evaluation.results import Evaluation
from druthers.evaluation.study import Study
from druthers.report import evaluation_summary as told
from druthers.report import study_summary, summaries

COLOURS = {"ship": "bold green", "hold": "bold red", "undecided": "bold yellow"}
UNWRAPPED = 1000


def show(summary: summaries.Summary) -> None:
    console = _console()
    for block in summary:
        if isinstance(block, str):
            console.print(_text(block), soft_wrap=True)
            continue
        first, *figures = map(_text, block.header)
        columns = (
            Column(first, overflow="fold"),
            *(Column(name, justify="right", no_wrap=True) for name in figures),
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in block.rows:
            table.add_row(*map(_text, row))
        console.print(table, "")


def show_evaluation(evaluation: Evaluation) -> None:
    """The verdicts come last, where the eye lands."""
    diagnostics = told.judge_summary(evaluation), told.overlap_summary(evaluation)
    for summary in (*diagnostics, told.slices_summary(evaluation), told.policies_summary(evaluation)):
        show([*summary, ""] if summary and isinstance(summary[-1], str) else summary)
    show_verdicts(evaluation)


def show_verdicts(evaluation: Evaluation) -> None:
    for comparison in evaluation.comparisons:
        _show_verdict(comparison.verdict, told.comparison_sentence(comparison), comparison.reason)


def show_study(study: Study) -> None:
    show([*study_summary.metrics_summary(study), "", *study_summary.checks_summary(study)])
    show([*told.policies_summary(study.evaluation), ""] if study.evaluation else [])
    for ruling, sentence in study_summary.rulings(study):
        _show_verdict(ruling.verdict, sentence, ruling.reason)
    show([*study_summary.remedies(study), *study_summary.head_to_head(study)])


def _show_verdict(verdict: str, sentence: str, reason: str) -> None:
    _console().print(Text(verdict.upper(), COLOURS[verdict]), _text(sentence), soft_wrap=True)
    show([f"  {reason}"])


def show_inspection(result: Inspection) -> None:
    show([*summaries.inspection_summary(result), f"Report: {result.report}", ""])
    show(["What to do:" if result.findings else "No check found anything to fix."])
    for number, finding in enumerate(result.findings, 1):
        examples = [f"   See {'; '.join(finding.examples)}."] if finding.examples else []
        show([f"{number}. {finding.problem}", *examples, f"   {finding.remedy}"])


def printable(text: str) -> str:
    """Names from users' files must not act on the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _text(text: str) -> Text:
    return Text(printable(text))


def _console() -> Console:
    return Console(width=None if Console().is_terminal else UNWRAPPED)
