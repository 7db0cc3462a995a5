"""The simulated cases, and one repeat of a case by druthers and by its peers."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scenarios as s
from numpy.random import Generator

from druthers.evaluation.analysis import analyse
from druthers.evaluation.answers import Answers, Slice, known
from druthers.evaluation.verdict import Rule


class Case(NamedTuple):
    world: s.World
    layout: s.Layout
    mode: str = "direct"

    def draw(self, random: Generator) -> Answers:
        if self.mode == "direct":
            return self.world.answers(random, self.layout(random))
        return self.world.logged(random, self.layout(random), fresh=self.mode == "dr")


class Outcome(NamedTuple):
    """Intervals for the new policy's value and its difference from the base, NaN when refused."""

    low: float = np.nan
    high: float = np.nan
    gain_low: float = np.nan
    gain_high: float = np.nan
    ships: bool = False


class Score(NamedTuple):
    answered: float
    value_coverage: float
    value_width: float
    gain_coverage: float
    gain_width: float
    shipped: float


PAIRED = s.paired(50)
# The Direct estimator was shaped on these.
KNOWN = {
    "A good judge": Case(s.GOOD_JUDGE, PAIRED),
    "A, separate labels": Case(s.GOOD_JUDGE, s.separate(50, 50)),
    "A, nested labels": Case(s.GOOD_JUDGE, s.nested(480, 50)),
    "B merely longer": Case(s.MERELY_LONGER, PAIRED),
    "C gamed judge": Case(s.GAMED_JUDGE, PAIRED),
    "D pass or fail, 25 pairs": Case(s.PASS_FAIL, s.paired(25)),
    "R rare failures, 25 pairs": Case(s.RARE_FAILURES, s.paired(25)),
    "R rare failures": Case(s.RARE_FAILURES, PAIRED),
}
UNLABELLED = {
    "B, base labels only": Case(s.MERELY_LONGER, s.nested(100, 0)),
    "C, base labels only": Case(s.GAMED_JUDGE, s.nested(100, 0)),
}
# These were written after it, and nothing was adjusted to them.
UNTUNED = {
    "1 to 6 draws a prompt": Case(s.Scenario(gain=0.15, most_draws=6), s.paired(50, 300)),
    "a judge that has it backwards": Case(s.Scenario(gain=0.15, insight=-1.2), PAIRED),
    "star ratings, a pass/fail judge": Case(s.Scenario(gain=0.15, stars=True), PAIRED),
    "8% unseen disasters": Case(s.Scenario(gain=0.3, disasters=0.08), PAIRED),
    "80% of answers unchanged": Case(s.Scenario(gain=0.3, unchanged=0.8), PAIRED),
    "60 prompts, all labelled": Case(s.GOOD_JUDGE, s.paired(60, 60)),
    "labels that partly overlap": Case(s.MERELY_LONGER, s.separate(120, 40, 200)),
}
# The rules on weights were shaped on these.
LOGGED = {
    **{
        f"IPS, spread {each}": Case(s.Tilted(each), s.nested(1000, 0), "ips")
        for each in (0.5, 1, 1.5, 2, 3, 5)
    },
    **{
        f"{mode.upper()}, {name}, {labels} labels": Case(world, s.nested(labels, 0), mode)
        for mode in ("ips", "dr")
        for name, world in (("A", s.GOOD_JUDGE), ("B", s.MERELY_LONGER), ("C", s.GAMED_JUDGE))
        for labels in (50, 480)
    },
    "IPS, 15% disasters, none logged": Case(s.Scenario(gain=0.15, disasters=0.15), s.nested(200, 0), "ips"),
}
LOGGED_UNTUNED = {
    f"{mode.upper()}, {name}": Case(world, s.nested(200, 0), mode)
    for mode in ("ips", "dr")
    for name, world in (
        ("1 to 6 draws a prompt", s.Scenario(gain=0.5, most_draws=6)),
        ("star ratings", s.Scenario(gain=-0.4, flattery=0.3, stars=True)),
        ("pass or fail, longer", s.Scenario(gain=-0.3, longer=0.6, taste_for_length=0.8, pass_level=2)),
    )
}


def arena_cases(folder: Path) -> dict[str, Case]:
    similar, unhelpful = s.Arena(folder, "parallel_universe_prompt"), s.Arena(folder, "unhelpful")
    return {
        "E Arena, a similar policy": Case(similar, PAIRED),
        "E, separate labels": Case(similar, s.separate(50, 50)),
        "E, nested labels": Case(similar, s.nested(480, 50)),
        "U Arena, unhelpful": Case(unhelpful, PAIRED),
        "U, base labels only": Case(unhelpful, s.nested(100, 0)),
    }


def by_druthers(answers: Answers) -> Outcome:
    result = analyse(answers, 0, Rule())
    value, (gain,) = result.policies["new"], result.comparisons
    if value.estimate is None or gain.difference is None or value.estimator != result.mode:
        return Outcome()
    return Outcome(value.low, value.high, gain.low, gain.high, gain.verdict == "ship")


def by_cje(answers: Answers) -> Outcome:
    """With its defaults, which give its narrowest intervals. It ships when its interval lies above zero."""
    import cje

    logging.disable(logging.WARNING)
    rows = s.as_rows(answers)
    with warnings.catch_warnings(action="ignore"):
        result = cje.analyze_dataset(
            fresh_draws_data={name: [row for row in rows if row["policy"] == name] for name in s.NAMES}
        )
        try:
            gain = result.compare_policies("new", "base")
        except ValueError, RuntimeError:
            return Outcome()
    low, high = gain.get("ci_lower", np.nan), gain.get("ci_upper", np.nan)
    return Outcome(*result.ci()[1], low, high, low > 0)


def by_ppi(answers: Answers) -> Outcome:
    """PPI++ on prompt means: on their differences where labels are paired, and else on each policy."""
    from ppi_py import ppi_mean_ci

    def interval(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if not 0 < (labelled := known(labels)).sum() < len(labels):
            return np.full(2, np.nan)
        with warnings.catch_warnings(action="ignore"):
            return np.ravel(ppi_mean_ci(labels[labelled], scores[labelled], scores[~labelled], alpha=0.05))

    labels, scores = answers.labels, answers.scores
    base, new = map(interval, labels, scores, strict=True)
    gain = new.mean() - base.mean() + np.array([-0.5, 0.5]) * np.hypot(np.ptp(base), np.ptp(new))
    if known(labels).all(0).sum() == known(labels[1]).sum():
        gain = interval(labels[1] - labels[0], scores[1] - scores[0])
    return Outcome(*new, *gain, gain[0] > 0)


def score(case: Case, repeats: int, method=by_druthers, seed: int = 0) -> Score:
    """Every method sees the same data. Coverage and width are of the repeats that it answered."""
    (value, gain), random = case.world.truth(), np.random.default_rng(seed)
    outcomes = np.array([method(case.draw(random)) for _ in range(repeats)], float)
    if not (answered := known(outcomes).all(1)).any():
        return Score(0, *[np.nan] * 4, 0)
    low, high, gain_low, gain_high, ships = outcomes[answered].T
    covered = (low <= value) & (value <= high), (gain_low <= gain) & (gain <= gain_high)
    figures = covered[0], high - low, covered[1], gain_high - gain_low
    return Score(answered.mean(), *map(np.mean, figures), ships.sum() / repeats)


def rechecked(world: s.World, repeats: int, most: int, prompts: int = 1000, rule: Rule = Rule()) -> float:  # noqa: B008
    """The share that ship at some look, when looking after every 20 pairs up to `most`."""
    random, shipped = np.random.default_rng(0), 0
    for _ in range(repeats):
        answers = world.answers(random, s.paired(most, prompts)(random))
        looks = (
            replace(
                answers, label=np.where(answers.prompt < count, answers.label, np.nan), batches=count // 20
            )
            for count in range(20, most + 1, 20)
        )
        shipped += any(analyse(look, 0, rule).ships for look in looks)
    return shipped / repeats


def among_rivals(repeats: int, rivals: int) -> float:
    """The share in which any of several policies, all no better than the base, has an interval above zero."""
    random, wrong = np.random.default_rng(0), 0
    for _ in range(repeats):
        scores, _, labels = s.Scenario(most_draws=rivals + 1).draw(random, 300)
        policy, prompt = np.divmod(np.arange((rivals + 1) * 300), 300)
        label = np.where(prompt < 50, labels[0, prompt, policy], np.nan)
        names = [f"policy {n}" for n in range(rivals + 1)]
        answers = Answers(names, policy, prompt, scores[0, prompt, policy], 0.0 * policy, label, policy < 0)
        wrong += any(found.low > 0 for found in analyse(answers, 0, Rule()).comparisons)
    return wrong / repeats


def in_slices(repeats: int, slices: int) -> float:
    """The coverage of a slice's value, with 60 labelled pairs shared out among the slices at random."""
    random, covered = np.random.default_rng(0), []
    for _ in range(repeats):
        answers = s.GOOD_JUDGE.answers(random, s.paired(60)(random))
        kind = random.integers(slices, size=answers.prompts)[answers.prompt]
        sliced = replace(answers, slices=[Slice("kind", str(n), kind == n) for n in range(slices)])
        values = (each.policies["new"] for each in analyse(sliced, 0, Rule()).slices)
        covered += [value.low <= s.GOOD_JUDGE.truth()[0] <= value.high for value in values if value]
    return float(np.mean(covered))
