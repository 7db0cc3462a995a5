"""How judges' verdicts on pairs agree with labels, and where they lean. Intervals are over prompts."""

from typing import NamedTuple

import msgspec
import numpy as np

from druthers.evaluation.answers import Floats, Ints, Mask, known
from druthers.evaluation.estimators import clustered_mean, difference_interval, value_interval
from druthers.evaluation.results import Interval
from druthers.records import Result, Usage

ALPHA = 0.05


class Figures(msgspec.Struct, kw_only=True):
    """Each figure is None where too few prompts give it."""

    pairs: int
    accuracy: float | None  # no verdict earns half
    length_bias: float | None  # how much more often it picks the longer answer than the labels do
    position_bias: float | None = None  # how much more often the answer shown first wins than loses
    flip_rate: float | None = None  # the share of verdicts that swapping the order changes
    failure_rate: float | None = None
    intervals: dict[str, tuple[float, float]]

    def interval(self, name: str) -> Interval | None:
        return Interval(getattr(self, name), *self.intervals[name]) if name in self.intervals else None


class PanelFigures(Figures, kw_only=True):
    weights: dict[str, float]
    fitted_on: int  # labels
    cross_validated: bool
    best_member: str
    gain: float | None  # in accuracy over that member, on the same pairs


class Audit(Result, kw_only=True):
    pairs: int  # with a label of a or b
    prompts: int
    judges: dict[str, Figures]  # the most accurate first
    equal_vote: Figures
    without_labels: Figures  # the panel as `judge` forms it with no --fit
    panel: PanelFigures | None
    use: str | None  # "panel", a judge, or none of them
    reason: str
    usage: Usage
    notes: list[str]
    report: str | None = None


class Labelled(NamedTuple):
    """One entry for each pair. A side is 1 for `a` and −1 for `b`."""

    side: Floats
    longer: Floats  # 0 where the two are of one length
    prompt: Ints

    def credit(self, verdicts: Floats) -> Floats:
        return (1 + verdicts * self.side) / 2

    def share(self, values: Floats) -> Interval | None:
        estimate = clustered_mean(values, self.prompt)
        return value_interval(estimate, ALPHA) if estimate else None

    def difference(self, values: Floats) -> Interval | None:
        estimate = clustered_mean(values, self.prompt)
        return difference_interval(estimate, ALPHA) if estimate else None


def figures(labelled: Labelled, verdicts: Floats, **more: Interval | None) -> Figures:
    """`verdicts` are sides or 0, and NaN on the pairs that do not count."""
    picks_longer = (verdicts - labelled.side) * labelled.longer / 2
    found = {
        "accuracy": labelled.share(labelled.credit(verdicts)),
        # Only where it takes a side, or abstaining would look like a taste for whatever the labels dislike.
        "length_bias": labelled.difference(np.where(verdicts * labelled.longer != 0, picks_longer, np.nan)),
        **more,
    }
    return Figures(
        pairs=int(known(verdicts).sum()),
        intervals={name: (each.low, each.high) for name, each in found.items() if each},
        **{name: each.estimate if each else None for name, each in found.items()},
    )


def judge_figures(labelled: Labelled, leans: Floats, asked: Mask, ordered: bool) -> Figures:
    """`leans` is [pairs, 2], with `a` shown first and then `b`, and NaN for a failure."""
    verdicts = np.where(asked, np.sign(np.nan_to_num(leans).sum(1).round(9)), np.nan)
    more = {"failure_rate": labelled.share(np.where(asked, np.isnan(leans).mean(1), np.nan))}
    if ordered:
        first, second = np.sign(leans.T)
        more["position_bias"] = labelled.difference((first - second) / 2)
        more["flip_rate"] = labelled.share(np.sign(np.abs(first - second)))
    return figures(labelled, verdicts, **more)
