"""The charts of `evaluate`."""

from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from druthers.evaluation.results import Evaluation
from druthers.report.charts import BLUE, COLOURS, GREY, ORANGE, as_svg, new_axes, short, styled
from druthers.report.evaluation_summary import percent

SIZE = 4.2, 3.6


@styled
def intervals_chart(evaluation: Evaluation) -> str:
    axes = new_axes(7, 1 + 0.4 * len(evaluation.policies))
    marks: dict[str, Any] = {}
    for row, policy in enumerate(evaluation.policies.values()):
        if policy.estimate is not None and policy.low is not None and policy.high is not None:
            reach, own = (
                [[policy.estimate - policy.low], [policy.high - policy.estimate]],
                policy.basis == "own_labels",
            )
            kind = (
                f"estimate and {percent(evaluation.confidence)} interval"
                if own
                else "not from its own labels"
            )
            marks[kind] = axes.errorbar(
                policy.estimate,
                row,
                xerr=reach,
                fmt="o",
                color=BLUE if own else GREY,
                capsize=4,
                clip_on=False,
            )
        if policy.judge_mean is not None:
            (marks["the judge's uncorrected mean"],) = axes.plot(
                policy.judge_mean, row, "x", color=ORANGE, clip_on=False
            )
    names = [
        short(name) + " (refused)" * (policy.estimate is None) for name, policy in evaluation.policies.items()
    ]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel="mean label")
    return _with_legend(axes, marks, 3)


@styled
def calibration_chart(evaluation: Evaluation) -> str:
    axes, marks = new_axes(*SIZE), {}
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    for (name, policy), colour in zip(evaluation.policies.items(), cycle(COLOURS)):
        if bands := [band for band in policy.calibration if band.labelled_prompts]:
            scores, labels = (
                [band.mean_score or 0 for band in bands],
                [band.mean_label or 0 for band in bands],
            )
            sizes = [8 + 150 * band.labelled_prompts / policy.labels for band in bands]
            (marks[name],) = axes.plot(scores, labels, color=colour, linewidth=1)
            axes.scatter(scores, labels, sizes, color=colour, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="judge score", ylabel="mean label")
    return _with_legend(axes, marks) if marks else ""


@styled
def coverage_chart(evaluation: Evaluation) -> str:
    axes, marks = new_axes(*SIZE), {}
    labelled = [band for policy in evaluation.policies.values() for band in policy.calibration]
    if total := sum(band.labelled_prompts for band in labelled):
        shares = [
            sum(b.labelled_prompts for b in labelled if round(10 * b.low) == n) / total for n in range(10)
        ]
        marks["all labels"] = axes.bar(
            [n / 10 for n in range(10)], shares, 0.1, align="edge", color="#dde2e7"
        )
    for (name, policy), colour in zip(evaluation.policies.items(), cycle(COLOURS)):
        if counts := {round(10 * band.low): band.answers for band in policy.calibration}:
            shares = [counts.get(n, 0) / sum(counts.values()) for n in range(10)]
            (marks[name],) = axes.plot([(n + 0.5) / 10 for n in range(10)], shares, ".-", color=colour)  # type: ignore[assignment]
    axes.set(xlim=(0, 1), ylim=(0, None), xlabel="judge score", ylabel="share of answers")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _with_legend(axes, marks)


@styled
def weights_chart(evaluation: Evaluation) -> str:
    axes, marks = new_axes(7, 3), {}
    for (name, policy), colour in zip(evaluation.policies.items(), cycle(COLOURS)):
        if policy.overlap:
            (marks[name],) = axes.plot(
                *zip(*policy.overlap.heaviest, strict=True), ".-", color=colour, clip_on=False
            )
    if not marks:
        return ""
    shares = [10 ** (-n / 10) for n in range(31)]
    axes.plot(shares, shares, "--", color=GREY, linewidth=1)
    axes.set(
        xscale="log",
        xlim=(0.001, 1),
        ylim=(0, 1),
        xlabel="the heaviest prompts",
        ylabel="their share of the weight",
    )
    axes.set_xticks([0.001, 0.01, 0.1, 1], ["0.1%", "1%", "10%", "all"])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(axes, marks, 3)


def _with_legend(axes: Axes, marks: dict[str, Any], columns: int = 2) -> str:
    if marks and axes.figure.figure:
        axes.figure.legend(marks.values(), map(short, marks), loc="outside upper left", ncols=columns)
    return as_svg(axes)
