"""From the logged values to one score out of 10 for each answer, and the judge that it compares under."""

from collections.abc import Mapping

import numpy as np

from druthers.errors import InputError
from druthers.keys import Column, Names, numbered
from druthers.readers.columns import BLANK, DROP_REASONS, Table
from druthers.readers.options import ReadOptions
from druthers.readers.score_values import NAME_THE_SCALE, Spelling, lower_may_be_better, require_direction
from druthers.readers.table import Log
from druthers.readers.thumbs import split_thumbs
from druthers.readers.values import plain_name
from druthers.records import TEN, UNIT, Location, Scale

THUMBS = Scale(-1, 1)


def tidy(scores: Column) -> Column:
    """Without floating-point dust, by which 8.2 − 7.7 would fall short of 0.5."""
    return np.round(scores, 9)


def score_samples(log: Log, options: ReadOptions) -> int:
    """Fill `score`, which is NaN where any part of a mix is missing, and `judge`.

    A user's thumb replaces the other scores of its sample. Returns how many did, if the log has both kinds.
    """
    samples, weights = log.located.samples, dict(options.weights)
    _require_known(log, weights, options.scales)
    scores, thumbs = split_thumbs(log, log.scores[np.isfinite(log.scores["value"])], options)
    judge_weights = {name: weight for name, weight in weights.items() if name not in thumbs.score_names}
    _mix_scores(log, scores if judge_weights or not weights else scores[:0], judge_weights, options.scales)
    has_thumb, is_judged = ~np.isnan(thumbs.values), ~np.isnan(samples["score"])
    if has_thumb.any():
        # A thumb compares with any judge's score, so one that stands alone takes the most common judge.
        judges, counts = np.unique(samples["judge"][is_judged], return_counts=True)
        samples["judge"][has_thumb & ~is_judged] = judges[counts.argmax()] if len(judges) else 0
        samples["score"][has_thumb] = tidy(10 * thumbs.values[has_thumb])
        samples["drop_reason"][
            has_thumb & (samples["drop_reason"] == DROP_REASONS.index("judge_failure"))
        ] = 0
    return int(has_thumb.sum()) if is_judged.any() else 0


def _mix_scores(log: Log, scores: Table, weights: dict[str, float], scales: Mapping[str, Scale]) -> None:
    samples, labels = log.located.samples, log.metrics.labels()
    metric = numbered(scores["metric"])
    metrics = [labels[code] for code in scores["metric"][metric.first].tolist()]
    order = np.argsort(metric.number, kind="stable")
    past_one = {metrics[n][0] for n in np.flatnonzero(np.bincount(metric.number[scores["value"] > 1]))}
    shares, judges, names = np.full(len(scores), np.nan), np.zeros(len(scores), np.uint64), Names()
    for (name, judge, fixed), rows in zip(
        metrics, np.split(order, np.cumsum(np.bincount(metric.number))), strict=False
    ):
        if name in weights or not weights:
            given = (
                scales.get(plain_name(judge or name))
                or scales.get(plain_name(name))
                or scales.get("")
                or fixed
            )
            shares[rows], scale = _as_shares(log, scores[rows], name, given, name in past_one)
            judges[rows] = names[name, judge, scale]  # scores on two scales are never one judge's

    kept = ~np.isnan(shares)
    rows, shares, judges = scores["sample"][kept], shares[kept], judges[kept]
    titles = list(dict.fromkeys(name for name, _, _ in metrics))
    title = np.array([titles.index(name) for name, _, _ in metrics], int)[metric.number[kept]]
    if not weights:
        _require_one_score(log, rows, title, titles)
    total = np.zeros(len(samples))
    for name, weight in weights.items() or [("", 1.0)]:
        part = title == (titles.index(name) if name in titles else -1) if weights else slice(None)
        with np.errstate(invalid="ignore"):
            mean = np.bincount(rows[part], shares[part], len(samples)) / np.bincount(
                rows[part], None, len(samples)
            )
        total += abs(weight) * (mean if weight > 0 else 1 - mean)
    samples["score"] = tidy(10 * total / (sum(map(abs, weights.values())) or 1))
    distinct = numbered(rows, judges).first
    np.add.at(judge := np.zeros(len(samples), np.uint64), rows[distinct], judges[distinct])
    samples["judge"] = judge


def _as_shares(
    log: Log, scores: Table, name: str, scale: Scale | None, past_one: bool
) -> tuple[Column, Scale]:
    """One judge's values for one score, brought to [0, 1]."""
    values, spelling, drop_reasons = scores["value"], scores["spelling"], log.located.samples["drop_reason"]
    counted = (spelling == Spelling.NUMBER) | (spelling == Spelling.GROUPED)
    graded = not np.isin(values[counted], (-1, 0, 1)).all()
    # Among grades, "fail" or a lone -1 says that the judge failed, not that the answer did.
    failed = graded & (spelling == Spelling.VERDICT)
    if (scale.low >= 0) if scale else graded and not (values[values != -1] < 0).any():
        failed |= (values == -1) & (graded or scale != UNIT)
    drop_reasons[scores["sample"][failed]] = DROP_REASONS.index("judge_failure")
    # A row that will be dropped, such as a spreadsheet's total, says nothing about the scale.
    sound = (drop_reasons[scores["sample"]] == 0) & (
        log.located.samples["answer_form"][scores["sample"]] != BLANK
    )
    trusted = counted & sound
    low, high = scale = scale or _infer(
        log, scores[trusted if trusted.any() else counted & ~failed], name, past_one
    )
    shares = np.where(failed, np.nan, np.where(counted, (values - low) / (high - low), values))
    outside = (shares < 0) | (shares > 1)
    for row in np.flatnonzero(outside & sound)[:1]:
        cause = f"the {name} {values[row]:g} is outside {scale if counted[row] else UNIT}"
        raise InputError(_place(log, scores, row), cause, NAME_THE_SCALE)
    for row in np.flatnonzero((spelling == Spelling.GROUPED) & (np.abs(values) * 1000 <= high))[:1]:
        cause = f"the {name} could be {values[row]:g} or {values[row] * 1000:g}"
        raise InputError(_place(log, scores, row), cause, "Save the numbers with no thousands separator")
    return np.where(outside, np.nan, shares), scale


def _infer(log: Log, scores: Table, name: str, others_past_one: bool) -> Scale:
    values = scores["value"]
    if not len(values):
        return UNIT
    low, high, where = values.min(), values.max(), _place(log, scores, values.argmax())
    if np.isin(values, (-1, 1)).all() and low < 0:
        return THUMBS
    if low < 0 or high > 10:
        where = _place(log, scores, values.argmin()) if low < 0 else where
        cause = (
            f"the {name} {low if low < 0 else high:g} is outside {TEN} (they run from {low:g} to {high:g})"
        )
        raise InputError(where, cause, NAME_THE_SCALE)
    fractions = (values > 0) & (values < 1)
    if high <= 1 and (fractions.any() or high == 0 or not others_past_one):
        return UNIT
    if high <= 5:
        cause = f"this judge's highest {name}, {high:g}, could be out of {5 if high > 1 else 1} or of 10"
        raise InputError(where, cause, NAME_THE_SCALE)
    files = log.located.samples["file"][scores["sample"]]
    for row in np.flatnonzero(fractions & ~np.isin(files, files[values > 1]))[:1]:
        cause = f"this file's scores look like 0-1, and those of {where.file} like 0-10"
        raise InputError(
            _place(log, scores, row), cause, "Build them apart, or give --scale if they do share one"
        )
    return TEN


def _require_known(log: Log, weights: dict[str, float], scales: Mapping[str, Scale]) -> None:
    names = list(dict.fromkeys(name for name, _, _ in log.metrics))
    known = ", ".join(names) if log.side_scores else log.fields
    for name in weights.keys() - names:
        raise InputError(
            "--score", f"no row of {log.name} has `{name}` (there is: {known})", "Check the name"
        )
    for name in scales.keys() - {
        "",
        *map(plain_name, names),
        *(plain_name(judge) for _, judge, _ in log.metrics),
    }:
        raise InputError("--scale", f"no score or judge is named `{name}`", "Check the name")


def _require_one_score(log: Log, rows: Column, title: Column, titles: list[str]) -> None:
    if len(titles) > 1:
        for row in np.flatnonzero(np.bincount(rows[numbered(rows, title).first]) > 1)[:1]:
            names = [titles[n] for n in np.unique(title[rows == row]).tolist()]
            mix = ",".join(f"{name}={-1 if lower_may_be_better(name) else 1}" for name in names)
            remedy = f"Choose with --score NAME, or mix them as in --score {mix} (negative: lower is better)"
            raise InputError(
                log.located.place(int(row)), f"the answer has several scores: {', '.join(names)}", remedy
            )
    for n, name in enumerate(titles):
        for row in rows[title == n][:1]:
            require_direction(log.located.place(row), name)


def _place(log: Log, scores: Table, row: int | np.integer) -> Location:
    return log.located.place(scores["sample"][row])
