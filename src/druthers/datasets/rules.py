"""Which answers become which dataset rows: the cleaned rules, and the bare ones for `--no-clean`."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from druthers.datasets.pairs import (
    CORRECTION,
    CROSSRUN,
    REVISION,
    Rivals,
    pair_table,
    reversed_elsewhere,
    share_a_run,
)
from druthers.datasets.settings import Settings
from druthers.errors import InputError
from druthers.keys import Column, mixed, numbered, ranks, starts_of
from druthers.readers.columns import BLANK, DROP_REASONS, PROMPT_FIELDS, Located, Table, joined, top
from druthers.readers.scores import tidy
from druthers.records import DroppedRow

MOST_BARE_PAIRS, ABOVE_ANY_SCORE = 50_000_000, 11


class Selection(NamedTuple):
    """The datasets, as rows of the sample table."""

    sft: Column
    pairs: Table
    reward: Column
    rewards: Column
    rounds: Column  # of the trajectories, one after another
    kto: Column
    labels: Column

    def within(self, members: Column) -> Selection:
        sft, pairs, reward, rewards, rounds, kto, labels = self
        kept, kept_pairs = members[reward], members[pairs["chosen"]]
        return Selection(
            sft[members[sft]],
            pairs[kept_pairs],
            reward[kept],
            rewards[kept],
            rounds[members[rounds]],
            kto[members[kto]],
            labels[members[kto]],
        )

    def count_rows(self, samples: Table, per_turn: Container[str]) -> dict[str, int]:
        """The datasets in `per_turn` have a row for each assistant turn."""

        def count_samples(name: str, rows: Column) -> int:
            return int(samples["target_turn_count"][rows].sum()) if name in per_turn else len(rows)

        trajectories = int(starts_of(samples["run"][self.rounds]).sum())
        return {
            "sft": count_samples("sft", self.sft),
            "dpo": len(self.pairs),
            "kto": count_samples("kto", self.kto),
            "reward": count_samples("reward", self.reward),
            "trajectory": trajectories,
        }


def usable(log: Located, is_answer: Column, clean: bool, drops: list[DroppedRow]) -> Column:
    """The rows that have a prompt, a text and a score or a correction. The others are added to `drops`."""
    samples, left = log.samples, is_answer.copy()
    corrects, runs = samples["corrects"], samples["run"]
    speaks = samples["answer_form"] != BLANK
    if corrects.any():
        answer_of_run = np.full(runs.max() + 1, -1)
        answer_of_run[runs[~corrects]] = np.flatnonzero(~corrects)
        rows = np.flatnonzero(corrects & left)
        replaced = answer_of_run[runs[rows]]
        for name in (*PROMPT_FIELDS, "task_type"):
            samples[name][rows] = samples[name][replaced]
    scored = ~np.isnan(samples["score"])
    corrected = np.isin(runs, runs[corrects & speaks])
    reasons = {
        drop_reason: samples["drop_reason"] == code
        for code, drop_reason in enumerate(DROP_REASONS)
        if drop_reason and clean
    }
    reasons |= {"no_prompt": samples["prompt_form"] == BLANK, "empty_output": ~speaks}
    reasons["no_score"] = ~(scored | corrected)
    for reason, applies in reasons.items():
        drops += log.drops(np.flatnonzero(left & applies), reason)
        left &= ~applies
    rows = np.flatnonzero(left)
    prompt = numbered(samples["prompt"][rows])  # one copy of each is enough to read back
    copies = rows[prompt.first][prompt.number]
    samples["prompt_text"][rows] = samples["prompt_text"][copies]
    return rows


def bare(log: Located, rows: Column, settings: Settings) -> Selection:
    """A run counts as its last round, and nothing is merged."""
    samples, written = log.samples, rows[log.samples["corrects"][rows]]
    corrections = _corrections(samples, rows)
    rows = rows[~np.isnan(samples["score"][rows])]
    runs, scores = samples["run"][rows], samples["score"][rows]
    last = np.roll(starts_of(runs), -1)
    results, revised = rows[last], ~(last & starts_of(runs))
    prompts = numbered(samples["group"][results]).number
    contests = [
        (Rivals(runs[revised], scores[revised], settings.min_delta), rows[revised], REVISION),
        (Rivals(prompts, scores[last], settings.min_delta, settings.cap), results, CROSSRUN),
    ]
    if (count := sum(int(rivals.beaten.sum()) for rivals, _, _ in contests)) > MOST_BARE_PAIRS:
        largest = results[prompts == np.bincount(prompts).argmax()]
        cause = f"this prompt has {len(largest):,} runs, and the bare rules would write {count:,} pairs"
        raise InputError(log.place(largest[0]), cause, "Give --max-pairs, or leave out --no-clean")
    tables = [corrections]
    for rivals, among, source in contests:
        better, worse = (among[side] for side in rivals.pairs())
        tables.append(pair_table(better, worse, samples["score"][better] - samples["score"][worse], source))
    good = samples["passed"][results] & (scores[last] >= settings.min_score)
    sft = _sft(samples, results[good], scores[last][good], written, settings)
    pairs = _capped(samples, joined(tables), settings)
    return Selection(sft, pairs, results, scores[last], rows[revised], *_label(results, good, corrections))


def cleaned(log: Located, rows: Column, settings: Settings, drops: list[DroppedRow]) -> Selection:
    """Repeats of a text under one judge differ only by its noise, so they are one answer at their mean."""
    samples, written = log.samples, rows[log.samples["corrects"][rows]]
    corrections = _corrections(samples, rows)
    rows = rows[~np.isnan(samples["score"][rows])]
    runs, keys = samples["run"][rows], _text_keys(samples, rows)
    answer, first = numbered(keys, samples["judge"][rows])
    repeats = np.flatnonzero(first[answer] != np.arange(len(rows)))
    originals = first[answer[repeats]]
    merged = [f"merged into {place}" for place in log.places(rows[originals])]
    drops += log.drops(rows[repeats], "duplicate", merged)

    # From here on, arrays have one item per answer.
    scores = tidy(np.bincount(answer, samples["score"][rows]) / np.bincount(answer))
    answers, judges = rows[first], samples["judge"][rows[first]]
    texts, contests = numbered(keys[first]).number, numbered(samples["group"][answers], judges).number
    better, worse = Rivals(contests, scores, settings.min_delta, settings.cap).pairs()
    agreed = ~reversed_elsewhere(better, worse, texts, judges, scores)
    better, worse = better[agreed], worse[agreed]
    sources = np.where(share_a_run(better, worse, answer, runs), REVISION, CROSSRUN)
    judged = pair_table(answers[better], answers[worse], scores[better] - scores[worse], sources)

    # A text that several judges scored takes its reward from the judge that saw the most answers.
    rewarded = top(texts, np.bincount(contests)[contests] / len(contests))
    best = top(runs, samples["score"][rows])
    passed = np.zeros(len(rewarded), bool)
    best_passed = samples["passed"][rows[best]]
    passing = answer[best[best_passed]]
    passed[texts[passing]] = True
    good = rewarded[passed & (scores[rewarded] >= settings.min_score)]
    good = good[~np.isin(keys[first][good], _text_keys(samples, corrections["rejected"]))]
    sft = _sft(samples, answers[good], scores[good], written, settings)
    has_passed = passed | samples["passed"][answers[rewarded]]
    kto, labels = _label(
        answers[rewarded], has_passed & (scores[rewarded] >= settings.min_score), corrections
    )
    if len(corrections):  # a user's correction outranks a judge's score of the same text
        distinct = numbered(_text_keys(samples, kto)).first
        kto, labels = kto[distinct], labels[distinct]
    if len(corrections) or len(first) > len(rewarded):  # else each preference has one source
        judged = _consistent(samples, corrections, judged)
    return Selection(
        sft[numbered(_text_keys(samples, sft)).first],
        _capped(samples, judged, settings),
        answers[rewarded],
        scores[rewarded],
        _improvements(samples, rows, best),
        kto,
        labels,
    )


def assign_groups(samples: Table) -> None:
    """A sample without a group is compared with those of its prompt. A named group is split as one."""
    is_named = samples["group"] != 0
    samples["question"][is_named] = samples["group"][is_named]
    samples["group"] = np.where(is_named, samples["group"], samples["prompt"])


def _label(rows: Column, is_desirable: Column, corrections: Table) -> tuple[Column, Column]:
    """The KTO rows and their labels. A correction is desirable, and the response that it replaced is not."""
    is_uncorrected = ~np.isin(rows, corrections["rejected"])
    replaced = np.unique(corrections["rejected"])
    labels = np.ones(len(corrections), bool), np.zeros(len(replaced), bool), is_desirable[is_uncorrected]
    return np.concatenate([corrections["chosen"], replaced, rows[is_uncorrected]]), np.concatenate(labels)


def _text_keys(samples: Table, rows: Column) -> Column:
    return mixed(samples["prompt"][rows], samples["answer"][rows], samples["group"][rows])


def _corrections(samples: Table, rows: Column) -> Table:
    """A user's text over the answer that it replaced, as wide a gap as a thumb up over a thumb down."""
    written, others = rows[samples["corrects"][rows]], rows[~samples["corrects"][rows]]
    written = written[np.isin(samples["run"][written], samples["run"][others])]
    replaced = others[np.searchsorted(samples["run"][others], samples["run"][written])]
    changed = samples["answer"][written] != samples["answer"][replaced]
    return pair_table(written[changed], replaced[changed], 10.0, CORRECTION)


def _consistent(samples: Table, corrections: Table, judged: Table) -> Table:
    """Each preference once. A user's outranks a judge's, and users who disagree cancel out."""
    pairs = joined([corrections, judged])
    chosen, rejected = _text_keys(samples, pairs["chosen"]), _text_keys(samples, pairs["rejected"])
    overruled = np.isin(mixed(rejected, chosen), mixed(chosen, rejected)[: len(corrections)])
    distinct = numbered(chosen, rejected).first
    standing = distinct[~overruled[distinct]]
    return pairs[standing]


def _capped(samples: Table, pairs: Table, settings: Settings) -> Table:
    if settings.cap is None:
        return pairs
    prompts = numbered(samples["group"][pairs["chosen"]]).number
    return pairs[top(prompts, pairs["gap"], settings.cap)]


def _sft(samples: Table, rows: Column, scores: Column, written: Column, settings: Settings) -> Column:
    rows, scores = (
        np.concatenate([written, rows]),
        np.concatenate([np.full(len(written), ABOVE_ANY_SCORE), scores]),
    )
    return rows[top(numbered(samples["group"][rows]).number, scores)] if settings.best_of_n else rows


def _improvements(samples: Table, rows: Column, best: Column) -> Column:
    """Each run's unbroken rounds up to its best, less revisions that changed nothing. Each path once."""
    positions, runs = np.arange(len(rows)), samples["run"][rows]
    stretch = np.cumsum(starts_of(runs) | starts_of(samples["round"][rows] - positions))
    goal = best[np.cumsum(starts_of(runs)) - 1]
    rows = rows[(stretch == stretch[goal]) & (positions <= goal)]
    rows = rows[np.roll(starts_of(mixed(samples["run"][rows], samples["answer"][rows])), -1)]
    fresh = starts_of(samples["run"][rows])
    steps = mixed(_text_keys(samples, rows), ranks(samples["run"][rows]), np.zeros(len(rows)))
    kept = np.zeros(fresh.sum(), bool)
    kept[numbered(np.add.reduceat(steps, np.flatnonzero(fresh))).first] = True
    return np.compress(kept[np.cumsum(fresh) - 1] & ~(fresh & np.roll(fresh, -1)), rows)
